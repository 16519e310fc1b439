"""The collectives by which Paddle reshards a tensor. They are not always the cheapest."""

from collections.abc import Iterator
from typing import NamedTuple

from paddle_spmd._sharding import Mesh, Sharding


class ReshardCollective(NamedTuple):
    kind: str
    axis: str
    before: Sharding


def collectives(
    source: Sharding, target: Sharding, mesh: Mesh, *, dynamic: bool
) -> Iterator[ReshardCollective]:
    """Yield the collectives in order. Slicing and making a value partial need none."""
    dims, partial = list(source.dims), source.partial

    def collective(kind: str, axis: str) -> ReshardCollective:
        return ReshardCollective(kind, axis, Sharding(tuple(dims), partial))

    def reduce(*, scatter: bool) -> Iterator[ReshardCollective]:
        nonlocal partial
        for term in sorted(partial - target.partial):
            axis = term[0]
            into = [dim for dim, axes in enumerate(target.dims) if axis in axes]
            if bool(into) == scatter:
                yield collective("reduce_scatter" if scatter else "all_reduce", axis)
                partial -= {term}
                for dim in into:
                    dims[dim] += (axis,)

    if dynamic:
        yield from reduce(scatter=False)
    for dim in reversed(range(len(dims))):
        while dims[dim] and dims[dim] != target.dims[dim]:
            axis = dims[dim][-1]
            # On a mesh of several axes, Paddle gathers and then slices.
            transposes = len(mesh) == 1 and any(target.dims)
            yield collective("all_to_all" if transposes else "all_gather", axis)
            dims[dim] = dims[dim][:-1]
    yield from reduce(scatter=False)
    yield from reduce(scatter=True)
