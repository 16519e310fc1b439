"""Chooses among an op's sound strategies, with Paddle's tie-breaking.

Each operand wishes to keep its cuts, and a merge settles where the wishes disagree. The result is
then cut back to what the description allows, so no policy can make a rule unsound.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod

from paddle_spmd._inference.description import WHOLE, Dim, Factor, factors_of
from paddle_spmd._inference.merges import FactorAxes, Merge, Preference, by_role, earliest
from paddle_spmd._inference.operation import Operation, PartialTerm, PassedPartials, Strategy
from paddle_spmd._sharding import Axes, Mesh, Sharding


@dataclass(frozen=True)
class Policy:
    """How a rule chooses. The default is what most of Paddle's rules do."""

    merge: Merge = earliest
    stacks: bool = False
    """A dimension may keep several mesh axes. Otherwise it keeps the largest."""
    passes: bool = False
    """Partial values pass through linear inputs. Otherwise they are reduced first."""
    heeds: Sequence[int] | None = None
    """The positions of the operands whose shardings count, in order. By default, all."""
    ones: bool = True
    """A dimension of size 1 may stay cut."""
    late: bool = False
    """A factor that must stay whole still competes for its mesh axis, and wastes it."""
    gives_up: bool = False
    """If such a factor wins a mesh axis, nothing at all is cut."""

    def __post_init__(self) -> None:
        if self.heeds is not None:
            object.__setattr__(self, "heeds", tuple(self.heeds))

    def forward(self, op: Operation, mesh: Mesh, inputs: Sequence[Sharding]) -> Strategy:
        factor_axes = self._choose_axes(op, mesh, op.description.inputs, inputs)
        is_partial = self.passes and any(sharding.partial for sharding in inputs)
        groups = op.description.linear if is_partial else ()
        # Reducing the smaller operand of a product costs less.
        for group in sorted(groups, key=lambda group: -sum(prod(op.shapes[i]) for i in group)):
            if terms := _common_partials([inputs[index] for index in group]):
                return op.strategy(factor_axes, _passed_partials(op, factor_axes, group, terms))
        return op.strategy(factor_axes, {})

    def backward(self, op: Operation, mesh: Mesh, outputs: Sequence[Sharding]) -> Strategy:
        factor_axes = self._choose_axes(op, mesh, op.description.outputs, outputs)
        groups = op.description.linear if self.passes else ()
        return op.strategy(
            factor_axes,
            _passed_partials(op, factor_axes, groups[0], _common_partials(outputs))
            if groups
            else {},
        )

    def _choose_axes(
        self,
        op: Operation,
        mesh: Mesh,
        operands: Sequence[Sequence[Dim]],
        shardings: Sequence[Sharding],
    ) -> FactorAxes:
        wishes = self.wishes(op, mesh, operands, shardings)
        # Where Paddle has no answer to follow, its communicating kernel is not counted on.
        unwanted = (
            op.description.exchanged if op.description.exchanged and has_conflict(wishes) else ()
        )
        factor_axes: FactorAxes = {}
        for factor, axes in self.merge(op, mesh, wishes).items():
            while axes and not op.can_shard(factor, axes, mesh):
                axes = axes[:-1]
            if axes and self._may_shard(op, factor) and factor not in unwanted:
                factor_axes[factor] = axes
            elif self.gives_up:
                return {}
        return op.allowed(factor_axes, mesh)

    def wishes(
        self,
        op: Operation,
        mesh: Mesh,
        operands: Sequence[Sequence[Dim]],
        shardings: Sequence[Sharding],
    ) -> list[Preference]:
        """A dimension's axes fall to its outermost factor."""
        wishes = []
        for index in range(len(operands)) if self.heeds is None else self.heeds:
            factor_axes: FactorAxes = {}
            for position, axes in enumerate(shardings[index].dims):
                if axes:
                    dim = operands[index][position]
                    factor = f"{index}.{position}" if dim == WHOLE else factors_of(dim)[0]
                    if self.late or self._may_shard(op, factor):
                        factor_axes[factor] = (
                            axes if self.stacks or not axes[1:] else _largest(axes, mesh)
                        )
            wishes.append(Preference(factor_axes, shardings[index]))
        return wishes

    def _may_shard(self, op: Operation, factor: Factor) -> bool:
        size = op.sizes.get(factor)
        is_shunned = factor in tuple(op.description.shunned)  # which may be a string of letters
        return size is not None and not is_shunned and (self.ones or size != 1)


def has_conflict(wishes: Sequence[Preference]) -> bool:
    """Whether two operands cut one factor by different axes."""
    first: FactorAxes = {}
    return any(
        first.setdefault(f, axes) != axes
        for preference in wishes
        for f, axes in preference.factor_axes.items()
    )


def _largest(axes: Axes, mesh: Mesh) -> Axes:
    return (max(axes, key=mesh.__getitem__),)


def _common_partials(shardings: Sequence[Sharding]) -> list[PartialTerm]:
    partials = [sharding.partial for sharding in shardings]
    return sorted(frozenset.intersection(*partials)) if partials else []


def _passed_partials(
    op: Operation, factor_axes: FactorAxes, group: Collection[int], terms: list[PartialTerm]
) -> PassedPartials:
    """All of the partial values, or none."""
    passed: dict[PartialTerm, Collection[int]] = {}
    for term in terms:
        if not op.can_pass(term, factor_axes, passed):
            return {}
        passed[term] = group
    return passed


ELEMENTWISE = Policy(ones=False, late=True)
STACKING = Policy(stacks=True)
EVEN = Policy(by_role, stacks=True)
"""What Paddle's newer rules do."""
