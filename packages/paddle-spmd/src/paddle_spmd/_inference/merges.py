"""Ways to settle which mesh axes cut which factors, when an op's operands disagree."""

from collections.abc import Callable, Sequence
from itertools import chain
from math import inf, prod
from typing import NamedTuple

from paddle_spmd._inference.description import Factor
from paddle_spmd._inference.operation import Operation
from paddle_spmd._sharding import Axes, Mesh, Sharding

Cuts = dict[Factor, Axes]


class Wish(NamedTuple):
    """An operand's wish to stay as it is."""

    cuts: Cuts
    sharding: Sharding


Merge = Callable[[Operation, Mesh, Sequence[Wish]], Cuts]


def earliest(op: Operation, mesh: Mesh, wishes: Sequence[Wish]) -> Cuts:
    """The earlier operand wins."""
    cuts: Cuts = {}
    taken: set[str] = set()
    for wish in wishes:
        for factor, axes in wish.cuts.items():
            if factor not in cuts and (free := tuple([a for a in axes if a not in taken])):
                cuts[factor] = free
                taken.update(free)
    return cuts


def by_role(op: Operation, mesh: Mesh, wishes: Sequence[Wish]) -> Cuts:
    """Batch factors win, then the others from the largest down, and reduced ones lose.

    Batch factors are those with a number for a name. They, and reduced ones, take the axes of
    every operand, as far as those divide them.
    """
    reduced = op.description.reduced

    def is_batch(factor: Factor) -> bool:
        return isinstance(factor, int)

    def spread(wish: Wish) -> tuple[int, int]:
        own = [axes for factor, axes in wish.cuts.items() if is_batch(factor)]
        return sum(len(axes) > 1 for axes in own), mesh.devices(chain(*own))

    def rank(claim: tuple[Factor, Axes]) -> tuple[int, int]:
        factor = claim[0]
        return (
            (0, 0)
            if is_batch(factor)
            else (2, 0)
            if factor in reduced
            else (1, -op.sizes.get(factor, 0))
        )

    ranked = sorted(wishes, key=spread, reverse=True) if wishes[1:] else wishes
    cuts: Cuts = {}
    claims = [claim for wish in ranked for claim in wish.cuts.items() if is_batch(claim[0])]
    claims += [claim for wish in wishes for claim in wish.cuts.items() if not is_batch(claim[0])]
    for factor, axes in sorted(claims, key=rank):
        if cuts:
            taken = set(chain(*cuts.values()))
            axes = cuts.get(factor, ()) + tuple([axis for axis in axes if axis not in taken])
        even = is_batch(factor) or factor in reduced
        cuts[factor] = _dividing(op, mesh, factor, axes) if even else axes
    return cuts


def outermost(op: Operation, mesh: Mesh, wishes: Sequence[Wish]) -> Cuts:
    """A product's outer factor takes over the axes of those inside it, while they divide it."""
    cuts = earliest(op, mesh, wishes)
    for dim in chain(*op.description.inputs, *op.description.outputs):
        if isinstance(dim, tuple) and dim:
            gathered: Axes = ()
            for axes in [cuts.pop(factor, ()) for factor in dim]:
                if not (axes and op.can_cut(dim[0], gathered + axes, mesh)):
                    break
                gathered += axes
            cuts[dim[0]] = gathered
    return cuts


def cheapest(op: Operation, mesh: Mesh, wishes: Sequence[Wish]) -> Cuts:
    """An axis on which the operands agree stays. Any other goes where the least data must move."""

    def role(sharding: Sharding, axis: str) -> object:
        return *(axis in axes for axes in sharding.dims), dict(sharding.partial).get(axis)

    def moved(factor: Factor, axis: str) -> float:
        if op.sizes[factor] < mesh[axis]:
            return inf
        return sum(
            prod(wish.sharding.local_shape(shape, mesh))
            for wish, shape in zip(wishes, op.shapes, strict=False)
            if factor not in wish.cuts
        )

    disputed = [axis for axis in mesh if len({role(wish.sharding, axis) for wish in wishes}) > 1]
    cuts: Cuts = {
        factor: (axis,)
        for axis in mesh
        for factor, axes in wishes[0].cuts.items()
        if axis in axes and axis not in disputed
    }
    for axis in disputed:
        costs = {factor: moved(factor, axis) for factor in op.sizes if factor not in cuts}
        if min(costs.values(), default=inf) < inf:
            cuts[min(costs, key=costs.__getitem__)] = (axis,)
    return cuts


def _dividing(op: Operation, mesh: Mesh, factor: Factor, axes: Axes) -> Axes:
    """A size that is not known is taken to divide."""
    while max(op.sizes.get(factor, 0), 0) % mesh.devices(axes):
        axes = axes[:-1]
    return axes
