"""Chooses among an op's sound strategies, with Paddle's tie-breaking.

Each operand wishes to keep its cuts, and a merge settles where the wishes disagree. The result is
then cut back to what the description allows, so no policy can make a rule unsound.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod

from paddle_spmd._inference.description import WHOLE, Dim, Factor, factors_of
from paddle_spmd._inference.merges import Cuts, Merge, Wish, by_role, earliest
from paddle_spmd._inference.operation import Operation, Passing, Strategy, Term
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
        cuts = self._cuts(op, mesh, op.description.inputs, inputs)
        is_partial = self.passes and any(sharding.partial for sharding in inputs)
        groups = op.description.linear if is_partial else ()
        # Reducing the smaller operand of a product costs less.
        for group in sorted(groups, key=lambda group: -sum(prod(op.shapes[i]) for i in group)):
            if terms := _shared([inputs[index] for index in group]):
                return op.strategy(cuts, _passing(op, cuts, group, terms))
        return op.strategy(cuts, {})

    def backward(self, op: Operation, mesh: Mesh, outputs: Sequence[Sharding]) -> Strategy:
        cuts = self._cuts(op, mesh, op.description.outputs, outputs)
        groups = op.description.linear if self.passes else ()
        return op.strategy(cuts, _passing(op, cuts, groups[0], _shared(outputs)) if groups else {})

    def _cuts(
        self,
        op: Operation,
        mesh: Mesh,
        operands: Sequence[Sequence[Dim]],
        shardings: Sequence[Sharding],
    ) -> Cuts:
        wishes = self.wishes(op, mesh, operands, shardings)
        # Where Paddle has no answer to follow, its communicating kernel is not counted on.
        unwanted = op.description.exchanged if op.description.exchanged and conflict(wishes) else ()
        cuts: Cuts = {}
        for factor, axes in self.merge(op, mesh, wishes).items():
            while axes and not op.can_cut(factor, axes, mesh):
                axes = axes[:-1]
            if axes and self._wants(op, factor) and factor not in unwanted:
                cuts[factor] = axes
            elif self.gives_up:
                return {}
        return op.allowed(cuts, mesh)

    def wishes(
        self,
        op: Operation,
        mesh: Mesh,
        operands: Sequence[Sequence[Dim]],
        shardings: Sequence[Sharding],
    ) -> list[Wish]:
        """A dimension's axes fall to its outermost factor."""
        wishes = []
        for index in range(len(operands)) if self.heeds is None else self.heeds:
            cuts: Cuts = {}
            for position, axes in enumerate(shardings[index].dims):
                if axes:
                    dim = operands[index][position]
                    factor = f"{index}.{position}" if dim == WHOLE else factors_of(dim)[0]
                    if self.late or self._wants(op, factor):
                        cuts[factor] = axes if self.stacks or not axes[1:] else _largest(axes, mesh)
            wishes.append(Wish(cuts, shardings[index]))
        return wishes

    def _wants(self, op: Operation, factor: Factor) -> bool:
        size = op.sizes.get(factor)
        is_shunned = factor in tuple(op.description.shunned)  # which may be a string of letters
        return size is not None and not is_shunned and (self.ones or size != 1)


def conflict(wishes: Sequence[Wish]) -> bool:
    """Whether two operands cut one factor by different axes."""
    first: Cuts = {}
    return any(
        first.setdefault(f, axes) != axes for wish in wishes for f, axes in wish.cuts.items()
    )


def _largest(axes: Axes, mesh: Mesh) -> Axes:
    return (max(axes, key=mesh.__getitem__),)


def _shared(shardings: Sequence[Sharding]) -> list[Term]:
    partials = [sharding.partial for sharding in shardings]
    return sorted(frozenset.intersection(*partials)) if partials else []


def _passing(op: Operation, cuts: Cuts, group: Collection[int], terms: list[Term]) -> Passing:
    """All of the partial values, or none."""
    passing: dict[Term, Collection[int]] = {}
    for term in terms:
        if not op.can_pass(term, cuts, passing):
            return {}
        passing[term] = group
    return passing


ELEMENTWISE = Policy(ones=False, late=True)
STACKING = Policy(stacks=True)
EVEN = Policy(by_role, stacks=True)
"""What Paddle's newer rules do."""
