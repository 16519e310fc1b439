"""Chooses among an op's sound strategies, breaking ties as Paddle does.

Each operand prefers to keep its sharding, and a merge function resolves their disagreements. The
result is then restricted to what the description allows, so no policy can make a rule unsound.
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
    """How a rule chooses among its sound strategies. The defaults match most of Paddle's rules.

    A policy affects only which strategy is chosen. Soundness comes from the `Description`.

    Attributes:
        merge: The function that decides between operands that disagree. By default, the earlier
            operand wins.
        stacks: Whether a dimension may keep several mesh axes. Otherwise it keeps the largest.
        passes: Whether partial values pass through linear inputs. Otherwise they are reduced first.
        heeds: The positions of the operands whose shardings count, in order of priority. By
            default, all of them.
        ones: Whether a dimension of size 1 may stay sharded.
        late: Whether a factor that cannot be sharded still competes for a mesh axis. If it wins,
            that axis is left unused.
        gives_up: Whether everything is replicated when such a factor wins a mesh axis.

    Example:
        ```python
        from paddle_spmd import Mesh
        from paddle_spmd.rules import Description, Policy, describe, rule

        @rule("lerp", Policy(heeds=[1, 0]))  # the second operand wins
        def lerp(x, y, /):
            return Description(["ab", "ab"], ["ab"])

        call = describe("lerp", (8, 8), (8, 8))
        print(call.forward(Mesh(mp=2), [("mp", None), (None, "mp")]))
        # [-, mp], [-, mp] -> [-, mp]
        ```
    """

    merge: Merge = earliest
    stacks: bool = False
    passes: bool = False
    heeds: Sequence[int] | None = None
    ones: bool = True
    late: bool = False
    gives_up: bool = False

    def __post_init__(self) -> None:
        if self.heeds is not None:
            object.__setattr__(self, "heeds", tuple(self.heeds))

    def forward(self, op: Operation, mesh: Mesh, inputs: Sequence[Sharding]) -> Strategy:
        """Choose a strategy from the inputs' shardings. `Call.forward` is the checked form.

        Args:
            op: The op's description, bound to its input shapes.
            mesh: The devices.
            inputs: The current sharding of each input.

        Returns:
            The chosen strategy.
        """
        factor_axes = self._choose_axes(op, mesh, op.description.inputs, inputs)
        if self.passes and any(sharding.partial for sharding in inputs):
            # The largest group goes first, since reducing a product's smaller operand costs less.
            groups = op.description.linear
            for group in sorted(groups, key=lambda group: -sum(prod(op.shapes[i]) for i in group)):
                if terms := _common_partials([inputs[index] for index in group]):
                    return op.strategy(factor_axes, _passed_partials(op, factor_axes, group, terms))
        return op.strategy(factor_axes, {})

    def backward(self, op: Operation, mesh: Mesh, outputs: Sequence[Sharding]) -> Strategy:
        """Choose a strategy from the outputs' shardings. `Call.backward` is the checked form.

        Args:
            op: The op's description, bound to its input shapes.
            mesh: The devices.
            outputs: The wanted sharding of each output.

        Returns:
            The chosen strategy.
        """
        factor_axes = self._choose_axes(op, mesh, op.description.outputs, outputs)
        if not (self.passes and op.description.linear):
            return op.strategy(factor_axes, {})
        group, terms = op.description.linear[0], _common_partials(outputs)
        return op.strategy(factor_axes, _passed_partials(op, factor_axes, group, terms))

    def _choose_axes(
        self,
        op: Operation,
        mesh: Mesh,
        operands: Sequence[Sequence[Dim]],
        shardings: Sequence[Sharding],
    ) -> FactorAxes:
        preferences = self.wishes(op, mesh, operands, shardings)
        # Paddle's rule raises on a conflict, so its communicating kernel cannot be relied on then.
        unwanted: Collection[Factor] = ()
        if op.description.exchanged and has_conflict(preferences):
            unwanted = op.description.exchanged
        factor_axes: FactorAxes = {}
        for factor, axes in self.merge(op, mesh, preferences).items():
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
        """Translate the operands' shardings into the mesh axes that each wants for each factor.

        The axes of a dimension that is a product go to its outermost factor.

        Args:
            op: The op's description, bound to its input shapes.
            mesh: The devices.
            operands: The described dimensions of the inputs, or of the outputs.
            shardings: The sharding of each of those tensors.

        Returns:
            The preference of each operand in `heeds`, as `merge` takes them.
        """
        preferences = []
        for index in range(len(operands)) if self.heeds is None else self.heeds:
            factor_axes: FactorAxes = {}
            for position, axes in enumerate(shardings[index].dims):
                if axes:
                    dim = operands[index][position]
                    factor = f"{index}.{position}" if dim == WHOLE else factors_of(dim)[0]
                    if self.late or self._may_shard(op, factor):
                        keeps_all = self.stacks or len(axes) == 1
                        factor_axes[factor] = axes if keeps_all else _largest(axes, mesh)
            preferences.append(Preference(factor_axes, shardings[index]))
        return preferences

    def _may_shard(self, op: Operation, factor: Factor) -> bool:
        size = op.sizes.get(factor)
        is_shunned = factor in tuple(op.description.shunned)  # which may be a string of letters
        return size is not None and not is_shunned and (self.ones or size != 1)


def has_conflict(preferences: Sequence[Preference]) -> bool:
    """Return whether two operands shard one factor by different mesh axes."""
    first: FactorAxes = {}
    return any(
        first.setdefault(factor, axes) != axes
        for preference in preferences
        for factor, axes in preference.factor_axes.items()
    )


def _largest(axes: Axes, mesh: Mesh) -> Axes:
    return (max(axes, key=mesh.__getitem__),)


def _common_partials(shardings: Sequence[Sharding]) -> list[PartialTerm]:
    partials = [sharding.partial for sharding in shardings]
    return sorted(frozenset.intersection(*partials)) if partials else []


def _passed_partials(
    op: Operation, factor_axes: FactorAxes, group: Collection[int], terms: list[PartialTerm]
) -> PassedPartials:
    """Return all of the partial values if all can pass through the op, and otherwise none."""
    passed: dict[PartialTerm, Collection[int]] = {}
    for term in terms:
        if not op.can_pass(term, factor_axes, passed):
            return {}
        passed[term] = group
    return passed


ELEMENTWISE = Policy(ones=False, late=True)
STACKING = Policy(stacks=True)
EVEN = Policy(by_role, stacks=True)
"""The policy of Paddle's newer rules."""
