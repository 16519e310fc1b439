"""Ops that reshape, join, slice, pad or repeat."""

from math import prod
from typing import Any

import numpy as np

from paddle_spmd._rule_testing.draw import Draw
from paddle_spmd._rule_testing.examples.registry import Arguments, example, narrowed
from paddle_spmd._rule_testing.query import Local
from paddle_spmd._simulator import Array


@example("transpose transpose2", lambda x, perm: x.transpose(perm))
def transpose(draw: Draw) -> Arguments:
    shape = draw.shape()
    order = draw.order(range(len(shape)))
    return [draw.floats(shape), [dim - len(shape) if draw.flag() else dim for dim in order]]


def _reshape(x: Array, shape: list[int], *, local: Local) -> Array:
    """Paddle replaces the attribute by the shape of the shard."""
    sizes = [size or x.shape[dim] for dim, size in enumerate(shape)]
    return x.reshape(local.shapes[0] if local.shapes else sizes)


@example("reshape reshape2", _reshape)
def reshape(draw: Draw) -> Arguments:
    primes = [draw.choice([2, 2, 3, 2, 3, 5]) for _ in range(draw.integer(1, 5))]

    def grouping() -> list[int]:
        order = draw.order(primes) if draw.flag() else primes
        cuts = sorted(draw.integer(0, len(primes)) for _ in range(draw.integer(0, 3)))
        return [prod(order[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]

    before, after = grouping(), grouping()
    after = [0 if before[d : d + 1] == [n] and draw.flag() else n for d, n in enumerate(after)]
    if draw.flag():
        after[draw.axis(len(after))] = -1
    return [draw.floats(before), after]


def _flatten(x: Array, start: int, stop: int) -> Array:
    stop = stop % x.ndim + 1
    return x.reshape(*x.shape[:start], prod(x.shape[start:stop]), *x.shape[stop:])


@example("flatten", _flatten)
def flatten(draw: Draw) -> Arguments:
    shape = draw.shape(1, 4)
    start, stop = sorted(draw.integer(0, len(shape) - 1) for _ in range(2))
    return [draw.floats(shape), start, stop - len(shape) if draw.flag() else stop]


def _squeeze(x: Array, axis: list[int], *, local: Local) -> Array:
    dropped = tuple(dim for dim in axis or range(x.ndim) if x.shape[dim] == 1)
    return x.reshape(local.shapes[0]) if local.shapes else x.squeeze(dropped)


@example("squeeze", _squeeze)
def squeeze(draw: Draw) -> Arguments:
    shape = [draw.choice([size, 1]) for size in draw.shape(1, 4)]
    return [draw.floats(shape), draw.axes(len(shape))]


def _unsqueeze(x: Array, axis: list[int]) -> Array:
    for position in axis:
        x = np.expand_dims(x, position)
    return x


@example("unsqueeze unsqueeze2", _unsqueeze)
def unsqueeze(draw: Draw) -> Arguments:
    shape = draw.shape(0)
    return [draw.floats(shape), [draw.axis(len(shape) + 1 + n) for n in range(draw.integer(1, 2))]]


@example("stack", lambda x, axis: np.stack(x, axis))
def stack(draw: Draw) -> Arguments:
    shape = draw.shape(0)
    return [[draw.floats(shape) for _ in range(draw.integer(1, 3))], draw.axis(len(shape) + 1)]


@example("concat", lambda x, axis: np.concatenate(x, axis))
def concat(draw: Draw) -> Arguments:
    shape = list(draw.shape())
    axis, parts = draw.axis(len(shape)), []
    for _ in range(draw.integer(1, 3)):
        shape[axis] = draw.size()
        parts.append(draw.floats(shape))
    return [parts, axis]


@example("split", lambda x, sections, axis: np.split(x, np.cumsum(sections[:-1]), axis))
def split(draw: Draw) -> Arguments:
    shape, sections = list(draw.shape()), list(draw.shape(2))
    shape[axis := draw.axis(len(shape))] = sum(sections)
    return [draw.floats(shape), sections, axis]


@example("split_with_num", lambda x, num, axis: np.split(x, num, axis))
def split_with_num(draw: Draw) -> Arguments:
    shape, count = list(draw.shape()), draw.integer(2, 3)
    shape[axis := draw.axis(len(shape))] *= count
    return [draw.floats(shape), count, axis]


@example("unbind unstack", lambda x, axis: list(np.moveaxis(x, axis, 0)))
def unbind(draw: Draw) -> Arguments:
    shape = list(draw.shape())
    shape[axis := draw.axis(len(shape))] = draw.choice([2, 3, 1])
    return [draw.floats(shape), axis]


def _strided_slice(x: Array, axes: list[int], *bounds: list[int]) -> Array:
    box = [slice(None)] * x.ndim
    for axis, *bound in zip(axes, *bounds, strict=True):
        box[axis] = slice(*bound)
    return x[tuple(box)]


def _slice(x: Array, axes: Any, starts: Any, ends: Any, _: Any, decrease_axis: Any) -> Array:
    return _strided_slice(x, axes, starts, ends).squeeze(tuple(decrease_axis))


@example("strided_slice", _strided_slice)
def strided_slice(draw: Draw) -> Arguments:
    shape = draw.shape()
    axes = draw.axes(len(shape)) or [0]
    starts = [draw.integer(0, shape[axis] - 1) for axis in axes]
    ends = [draw.integer(start + 1, shape[a]) for a, start in zip(axes, starts, strict=True)]
    return [draw.floats(shape), axes, starts, ends, [draw.integer(1, 2) for _ in axes]]


@example("slice", _slice)
def slice_(draw: Draw) -> Arguments:
    x, axes, starts, ends, _ = strided_slice(draw)
    single = [axis for axis, a, b in zip(axes, starts, ends, strict=True) if b == a + 1]
    return [x, axes, starts, ends, [1] * len(axes), [axis for axis in single if draw.flag()]]


@example("roll", lambda x, shifts, axis: np.roll(x, shifts, axis or None))
def roll(draw: Draw) -> Arguments:
    shape = draw.shape()
    axes = draw.axes(len(shape))
    return [draw.floats(shape), [1] * max(len(axes), 1), axes]


@example("pad", lambda x, sizes, fill: np.pad(x, np.reshape(sizes, (-1, 2)), constant_values=fill))
def pad(draw: Draw) -> Arguments:
    shape = draw.shape()
    return [draw.floats(shape), [draw.choice([0, 0, 0, 1]) for _ in shape * 2], 1]


@example("triu", np.triu)
@example("tril", np.tril)
def triangle(draw: Draw) -> Arguments:
    return [draw.floats(draw.shape(2, 4)), draw.choice([0, 1, -1])]


@example("tril_triu", lambda x, diagonal, lower: (np.tril if lower else np.triu)(x, diagonal))
def tril_triu(draw: Draw) -> Arguments:
    return [*triangle(draw), draw.flag()]


@example("tile", np.tile)
def tile(draw: Draw) -> Arguments:
    return [draw.floats(draw.shape()), [draw.choice([1, 2, 1]) for _ in range(draw.integer(1, 4))]]


def _expand(x: Array, shape: list[int], *, local: Local) -> Array:
    return np.broadcast_to(x, local.shapes[0] if local.shapes else shape)


@example("expand", _expand)
def expand(draw: Draw) -> Arguments:
    shape = draw.shape(1, 4)
    return [draw.floats(narrowed(draw, shape)), list(shape)]


@example("expand_as expand_as_v2", lambda x, y, shape, *, local: _expand(x, shape, local=local))
def expand_as(draw: Draw) -> Arguments:
    x, shape = expand(draw)
    return [x, draw.floats(shape), shape]
