"""Ops that scan, sort or search along a dimension."""

from paddle_spmd._inference.description import WHOLE, Description
from paddle_spmd._inference.policy import STACKING
from paddle_spmd._rules.registry import rule
from paddle_spmd._rules.shapes import AxisList, along, listed, resolve, resolve_all, unsharded
from paddle_spmd._sharding import Shape


@rule("cumsum")
def cumsum(x: Shape, /, axis: int = -1, flatten: bool = False, *_: object) -> Description:
    if flatten:
        return Description([unsharded(x)], [[WHOLE]], linear=[[0]])
    return along(x, [resolve(axis, len(x))], linear=[[0]])


@rule("cummax cummin")
@rule("argsort", STACKING)
def with_indices(x: Shape, /, axis: int = -1, *_: object) -> Description:
    return along(x, [resolve(axis, len(x))], outputs=2)


@rule("topk")
def topk(x: Shape, /, k: int = 1, axis: int = -1, *_: object) -> Description:
    dim = resolve(axis, len(x))
    if x and 0 <= x[dim] < k:
        raise ValueError(f"k is {k}, and x {list(x)} has only {x[dim]} elements along axis {axis}")
    return along(x, [dim], outputs=2)


@rule("nonzero")
def nonzero(condition: Shape, /) -> Description:
    return Description([unsharded(condition)], [[WHOLE, WHOLE]])


@rule("unique")
def unique(
    x: Shape,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: AxisList = (),
    *_: object,
) -> Description:
    """The outputs are the values, and then the indices, inverse and counts if requested."""
    resolve_all(axis, len(x))
    extras = [[WHOLE] if asked else [] for asked in (return_index, return_inverse, return_counts)]
    return Description([unsharded(x)], [unsharded(x) if listed(axis) else [WHOLE], *extras])
