"""The collectives that take a tensor from one sharding to another."""

from collections.abc import Iterator
from typing import NamedTuple

from paddle_spmd._sharding import Sharding


class Step(NamedTuple):
    kind: str
    axis: str
    before: Sharding
    after: Sharding


def reshard(source: Sharding, target: Sharding) -> Iterator[Step]:
    """One mesh axis at a time. Cutting a dimension further is local, so it takes no step."""
    dims, partial = list(source.dims), source.partial

    def cut_by(axis: str) -> bool:
        """Put `axis` where the target wants it, if that dimension is ready for it."""
        for dim, wanted in enumerate(target.dims):
            if _starts(wanted, (*dims[dim], axis)):
                dims[dim] += (axis,)
                return True
        return False

    for term in sorted(source.partial - target.partial):
        before, axis = Sharding(tuple(dims), partial), term[0]
        partial -= {term}
        kind = "reduce_scatter" if cut_by(axis) else "all_reduce"
        yield Step(kind, axis, before, Sharding(tuple(dims), partial))
    for dim, wanted in enumerate(target.dims):
        while not _starts(wanted, dims[dim]):
            before, axis = Sharding(tuple(dims), partial), dims[dim][-1]
            dims[dim] = dims[dim][:-1]
            kind = "all_to_all" if cut_by(axis) else "all_gather"
            yield Step(kind, axis, before, Sharding(tuple(dims), partial))


def _starts(axes: tuple[str, ...], prefix: tuple[str, ...]) -> bool:
    return axes[: len(prefix)] == prefix
