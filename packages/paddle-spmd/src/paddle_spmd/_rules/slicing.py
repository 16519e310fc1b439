"""Ops that keep, move, pad or repeat elements by their fixed positions."""

from collections.abc import Sequence
from dataclasses import replace

from paddle_spmd._inference.description import WHOLE, Description, Dim
from paddle_spmd._inference.policy import STACKING, Policy
from paddle_spmd._rules.registry import rule
from paddle_spmd._rules.shapes import (
    AxisList,
    along,
    expect_at_least,
    factors,
    listed,
    resolve,
    resolve_all,
    stretch,
)
from paddle_spmd._sharding import Shape


def _moves(x: Shape, axes: Sequence[int]) -> Description:
    return along(x, axes, linear=[[0]], copies=True)


@rule("slice")
def slice_(
    input: Shape,
    /,
    axes: Sequence[int],
    starts: object = None,
    ends: object = None,
    infer_flags: object = None,
    decrease_axis: Sequence[int] = (),
) -> Description:
    dropped = resolve_all(decrease_axis, len(input), "input")
    output = [dim for dim in factors(input) if dim not in dropped]
    whole = [resolve(axis, len(input), "input") for axis in axes] + dropped
    return Description([factors(input)], [output], whole=whole, linear=[[0]], copies=True)


@rule("strided_slice")
def strided_slice(x: Shape, /, axes: Sequence[int], *_: object) -> Description:
    return _moves(x, resolve_all(axes, len(x)))


@rule("roll")
def roll(x: Shape, /, shifts: object = None, axis: AxisList = ()) -> Description:
    """With no axis, it rolls the flattened tensor."""
    return _moves(x, [resolve(one, len(x)) for one in listed(axis)] or range(len(x)))


@rule("pad")
def pad(x: Shape, /, paddings: Sequence[int], *_: object) -> Description:
    if len(paddings) != 2 * len(x) or min(paddings, default=0) < 0:
        raise ValueError(f"paddings {list(paddings)} needs two widths for each of x {list(x)}")
    return along(x, [position // 2 for position, size in enumerate(paddings) if size])


@rule("triu tril tril_triu")
def triangle(x: Shape, /, *_: object) -> Description:
    expect_at_least("x", x, 2)
    return along(x, [len(x) - 2, len(x) - 1], linear=[[0]])


@rule("tile", STACKING)
def tile(x: Shape, /, repeat_times: Sequence[int]) -> Description:
    extra = len(repeat_times) - len(x)
    repeated = [dim for dim, times in enumerate(repeat_times, -extra) if times != 1]
    output = [WHOLE] * extra + factors(x)
    return Description([factors(x)], [output], whole=repeated, linear=[[0]], copies=True)


@rule("expand")
def expand(x: Shape, /, shape: Sequence[int]) -> Description:
    """In `shape`, -1 keeps a size of `x`."""
    if min(shape, default=0) < -1:
        raise ValueError(f"x {list(x)} cannot expand to {list(shape)}")
    kept = [1] * (len(shape) - len(x)) + list(x)
    target = tuple(old if new == -1 else new for old, new in zip(kept, shape, strict=False))
    dims = stretch("x", x, target, factors(target))
    output: list[Dim] = [WHOLE] * (len(target) - len(x)) + dims
    return Description([dims], [output], linear=[[0]], copies=True)


@rule("expand_as expand_as_v2", Policy(heeds=[1]))
def expand_as(x: Shape, y: Shape, /, target_shape: Sequence[int] = ()) -> Description:
    """Only the shape of `y` is used. If `y` is absent, `target_shape` is used instead."""
    if not y:
        op = expand(x, target_shape)
        return replace(op, inputs=[*op.inputs, []])
    dims = factors(y)
    return Description([stretch("x", x, y, dims), dims], [dims], linear=[[0]], copies=True)
