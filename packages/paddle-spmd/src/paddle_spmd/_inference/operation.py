"""An op with its arguments, and the sound ways of running it on a mesh."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import permutations, product
from typing import NamedTuple

from paddle_spmd._inference.description import ABSENT, Description, Dim, Factor
from paddle_spmd._sharding import Axes, Mesh, Reduction, Shape, Sharding

FactorAxes = Mapping[Factor, Axes]
"""The mesh axes that shard each factor, outermost first."""

PartialTerm = tuple[str, Reduction]
PassedPartials = Mapping[PartialTerm, Collection[int]]
"""The partial values that pass through an op, each with the inputs that have it."""

_ADDITIVE = Reduction.SUM, Reduction.AVG
_EXTREMES = Reduction.MAX, Reduction.MIN
_NONE: frozenset[PartialTerm] = frozenset()
_SCALAR = Sharding(())


class Strategy(NamedTuple):
    """One way to run an op on a mesh with no communication.

    If the inputs have these shardings, each device runs the op on its own shards, and the outputs
    have those.

    Attributes:
        inputs: The sharding that each input must have.
        outputs: The sharding that each output then has.
    """

    inputs: tuple[Sharding, ...]
    outputs: tuple[Sharding, ...]

    def __str__(self) -> str:
        return " -> ".join(", ".join(map(str, side)) for side in self)


@dataclass(frozen=True, eq=False)
class Operation:
    """A description with its input shapes. It decides what is legal, and a `Policy` chooses."""

    description: Description
    shapes: Sequence[Shape]
    """The shape of each input."""
    sizes: dict[Factor, int] = field(init=False)
    """The size of every factor that can be sharded. -1 is a size that is not known."""

    def __post_init__(self) -> None:
        op = self.description
        sizes: dict[Factor, int] = {}
        in_products: list[Factor] = []
        for dims, shape in zip(op.inputs, self.shapes, strict=True):
            for dim, size in zip(dims, shape, strict=True):
                if isinstance(dim, tuple):
                    in_products += dim
                elif sizes.get(dim, -1) < 0:
                    sizes[dim] = size
        for dims in op.outputs:
            for dim in dims:
                if isinstance(dim, tuple):
                    in_products += dim
                elif dim not in sizes:
                    sizes[dim] = -1
        for factor in in_products:
            sizes.pop(factor, None)
        sizes |= op.even
        for factor in op.whole:
            sizes.pop(factor, None)
        object.__setattr__(self, "sizes", sizes)

    def can_shard(self, factor: Factor, axes: Axes, mesh: Mesh) -> bool:
        """Return whether these axes can shard the factor, ignoring the other factors."""
        if (size := self.sizes.get(factor)) is None:
            return False
        kind = self.description.reduced.get(factor)
        if factor in self.description.even or kind == Reduction.AVG:
            return size > 0 and size % mesh.devices(axes) == 0
        if kind in _EXTREMES:  # an empty shard has no maximum or minimum
            return size > 0 and _smallest_shard(size, [mesh[axis] for axis in axes]) > 0
        return True

    def allowed(self, factor_axes: FactorAxes, mesh: Mesh) -> dict[Factor, Axes]:
        """Of factors that can each be sharded alone, keep those that can be sharded together."""
        op, kept = self.description, dict(factor_axes)
        if not op.even and len({*op.reduced.values()}) < 2:
            return kept
        kinds = [op.reduced[factor] for factor in factor_axes if factor in op.reduced]
        if not commute({*kinds}):
            for factor in factor_axes:
                if op.reduced.get(factor, kinds[0]) != kinds[0]:
                    del kept[factor]
        while noncontiguous := self._noncontiguous(kept, mesh):
            kept = {factor: axes for factor, axes in kept.items() if factor not in noncontiguous}
        return kept

    def _noncontiguous(self, factor_axes: FactorAxes, mesh: Mesh) -> set[Factor]:
        """Return the sharded factors whose shards would not be contiguous in some product."""
        op = self.description
        found: set[Factor] = set()
        if not op.even:
            return found
        for dims in (*op.inputs, *op.outputs):
            for dim in dims:
                if not isinstance(dim, tuple):
                    continue
                for position, outer in enumerate(dim):
                    if op.even.get(outer) != mesh.devices(factor_axes.get(outer, ())):
                        found.update(factor_axes.keys() & dim[position + 1 :])
                        break
        return found

    def can_pass(self, term: PartialTerm, factor_axes: FactorAxes, passed: PassedPartials) -> bool:
        """Return whether one more partial value can pass through a linear group."""
        op, (axis, kind) = self.description, term
        if any(axis in axes for axes in factor_axes.values()) or any(axis == a for a, _ in passed):
            return False
        others = [op.reduced[factor] for factor in factor_axes if factor in op.reduced]
        return (op.copies or kind in _ADDITIVE) and commute(
            {kind, *others, *(other for _, other in passed)}
        )

    def strategy(self, factor_axes: FactorAxes, passed: PassedPartials) -> Strategy:
        """Return the shardings that follow from these sharded factors and partial values."""
        op = self.description
        summed = [(f, kind) for f, kind in op.reduced.items() if f in factor_axes]

        def sharding(
            dims: Sequence[Dim], terms: Iterable[PartialTerm], is_summed: bool
        ) -> Sharding:
            if dims is ABSENT:
                return _SCALAR
            axes: list[Axes] = []
            present: list[Factor] = []
            for dim in dims:
                if isinstance(dim, tuple):
                    axes.append(
                        sum([factor_axes.get(factor, ()) for factor in dim], ()) if dim else ()
                    )
                    present += dim
                else:
                    axes.append(factor_axes.get(dim, ()))
                    present.append(dim)
            if is_summed and summed:
                pending = [
                    (a, kind) for f, kind in summed if f not in present for a in factor_axes[f]
                ]
                terms = [*terms, *pending]
            return Sharding(tuple(axes), frozenset(terms) if terms else _NONE)

        inputs = [
            sharding(dims, passed and [t for t in passed if i in passed[t]], i in op.added)
            for i, dims in enumerate(op.inputs)
        ]
        outputs = [sharding(dims, passed, True) for dims in op.outputs]
        return Strategy(tuple(inputs), tuple(outputs))

    def strategies(self, mesh: Mesh) -> Iterator[Strategy]:
        """Yield every sound strategy.

        Each mesh axis either replicates, shards a factor, or carries a partial value through.
        """
        op = self.description
        kinds = tuple(Reduction) if op.copies else _ADDITIVE
        carried = [(kind, tuple(group)) for group in op.linear for kind in kinds]
        seen = set()
        for roles in product([None, *self.sizes, *carried], repeat=len(mesh)):
            chosen = list(zip(mesh, roles, strict=True))
            axes_of = {f: [a for a, role in chosen if role == f] for f in self.sizes if f in roles}
            for orders in product(*map(permutations, axes_of.values())):
                factor_axes = dict(zip(axes_of, orders, strict=True))
                passed: dict[PartialTerm, Collection[int]] = {}
                for axis, role in chosen:
                    if isinstance(role, tuple) and self.can_pass(
                        (axis, role[0]), factor_axes, passed
                    ):
                        passed[axis, role[0]] = role[1]
                each_is_legal = all(
                    self.can_shard(factor, axes, mesh) for factor, axes in factor_axes.items()
                )
                legal = each_is_legal and self.allowed(factor_axes, mesh) == factor_axes
                if legal and (found := self.strategy(factor_axes, passed)) not in seen:
                    seen.add(found)
                    yield found


def _smallest_shard(size: int, counts: Sequence[int]) -> int:
    """Return the least shard size. 7 rows on 2 by 3 devices are split as 2, 2, 0, 1, 1 and 1."""
    if not counts:
        return size
    chunk = -(-size // counts[0])
    last = max(size - chunk * (counts[0] - 1), 0)
    if len(counts) == 1:
        return last
    return min(_smallest_shard(part, counts[1:]) for part in {chunk, last})


def commute(kinds: set[Reduction]) -> bool:
    """Return whether these reductions compute the same result in any order."""
    return len(kinds) < 2 or kinds.issubset(_ADDITIVE)
