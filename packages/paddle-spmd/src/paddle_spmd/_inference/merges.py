"""Ways to decide which mesh axes shard which factors, when an op's operands disagree."""

from collections.abc import Callable, Sequence
from itertools import chain
from math import inf, prod
from typing import NamedTuple

from paddle_spmd._inference.description import Factor
from paddle_spmd._inference.operation import Operation
from paddle_spmd._sharding import Axes, Mesh, Sharding

FactorAxes = dict[Factor, Axes]


class Preference(NamedTuple):
    """What one operand needs in order to keep its sharding."""

    factor_axes: FactorAxes
    sharding: Sharding

    @property
    def cuts(self) -> FactorAxes:
        """The released name of `factor_axes`, which callers of `Policy.wishes` may read."""
        return self.factor_axes


Merge = Callable[[Operation, Mesh, Sequence[Preference]], FactorAxes]


def earliest(op: Operation, mesh: Mesh, preferences: Sequence[Preference]) -> FactorAxes:
    """Give each factor and each mesh axis to the first operand that asks for it."""
    factor_axes: FactorAxes = {}
    taken: set[str] = set()
    for preference in preferences:
        for factor, axes in preference.factor_axes.items():
            if factor not in factor_axes and (free := tuple([a for a in axes if a not in taken])):
                factor_axes[factor] = free
                taken.update(free)
    return factor_axes


def by_role(op: Operation, mesh: Mesh, preferences: Sequence[Preference]) -> FactorAxes:
    """Shard batch factors first, then the others from the largest down, and reduced ones last.

    Batch factors are those whose name is a number. Batch and reduced factors take the mesh axes of
    every operand, for as long as those axes divide their size.
    """
    reduced = op.description.reduced

    def is_batch(factor: Factor) -> bool:
        return isinstance(factor, int)

    def spread(preference: Preference) -> tuple[int, int]:
        own = [axes for factor, axes in preference.factor_axes.items() if is_batch(factor)]
        return sum(len(axes) > 1 for axes in own), mesh.devices(chain(*own))

    def rank(claim: tuple[Factor, Axes]) -> tuple[int, int]:
        factor = claim[0]
        if is_batch(factor):
            return 0, 0
        if factor in reduced:
            return 2, 0
        return 1, -op.sizes.get(factor, 0)

    ranked = sorted(preferences, key=spread, reverse=True) if len(preferences) > 1 else preferences
    factor_axes: FactorAxes = {}
    claims = [
        claim
        for preference in ranked
        for claim in preference.factor_axes.items()
        if is_batch(claim[0])
    ]
    claims += [
        claim
        for preference in preferences
        for claim in preference.factor_axes.items()
        if not is_batch(claim[0])
    ]
    for factor, axes in sorted(claims, key=rank):
        if factor_axes:
            taken = set(chain(*factor_axes.values()))
            axes = factor_axes.get(factor, ()) + tuple([axis for axis in axes if axis not in taken])
        even = is_batch(factor) or factor in reduced
        factor_axes[factor] = _dividing_prefix(op, mesh, factor, axes) if even else axes
    return factor_axes


def outermost(op: Operation, mesh: Mesh, preferences: Sequence[Preference]) -> FactorAxes:
    """Move the axes of a product's inner factors to its outer one, while they divide its size."""
    factor_axes = earliest(op, mesh, preferences)
    for dim in chain(*op.description.inputs, *op.description.outputs):
        if isinstance(dim, tuple) and dim:
            gathered: Axes = ()
            for axes in [factor_axes.pop(factor, ()) for factor in dim]:
                if not (axes and op.can_shard(dim[0], gathered + axes, mesh)):
                    break
                gathered += axes
            factor_axes[dim[0]] = gathered
    return factor_axes


def cheapest(op: Operation, mesh: Mesh, preferences: Sequence[Preference]) -> FactorAxes:
    """Keep each axis on which the operands agree. Put any other where it moves the least data."""

    def role(sharding: Sharding, axis: str) -> object:
        return *(axis in axes for axes in sharding.dims), dict(sharding.partial).get(axis)

    def elements_moved(factor: Factor, axis: str) -> float:
        if op.sizes[factor] < mesh[axis]:
            return inf
        return sum(
            prod(preference.sharding.local_shape(shape, mesh))
            for preference, shape in zip(preferences, op.shapes, strict=False)
            if factor not in preference.factor_axes
        )

    conflicting = [
        axis
        for axis in mesh
        if len({role(preference.sharding, axis) for preference in preferences}) > 1
    ]
    factor_axes: FactorAxes = {
        factor: (axis,)
        for axis in mesh
        for factor, axes in preferences[0].factor_axes.items()
        if axis in axes and axis not in conflicting
    }
    for axis in conflicting:
        costs = {
            factor: elements_moved(factor, axis) for factor in op.sizes if factor not in factor_axes
        }
        if min(costs.values(), default=inf) < inf:
            factor_axes[min(costs, key=costs.__getitem__)] = (axis,)
    return factor_axes


def _dividing_prefix(op: Operation, mesh: Mesh, factor: Factor, axes: Axes) -> Axes:
    """Return the leading axes that divide the factor. An unknown size is assumed to divide."""
    while max(op.sizes.get(factor, 0), 0) % mesh.devices(axes):
        axes = axes[:-1]
    return axes
