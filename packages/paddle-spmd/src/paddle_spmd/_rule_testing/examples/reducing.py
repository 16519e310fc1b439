"""Reductions, scans and sorts."""

from collections.abc import Callable
from math import inf
from typing import Any

import numpy as np

from paddle_spmd._rule_testing.draw import Draw
from paddle_spmd._rule_testing.examples.registry import Arguments, example, softmax
from paddle_spmd._simulator import Array


def _over(function: Callable[..., Any], before: Callable[..., Any] = np.asarray) -> Any:
    return lambda x, axis, keep, *_: function(before(x), tuple(axis) or None, keepdims=keep)


def _reduce_base(x: Array, axis: list[int], keepdim: bool, reduce_type: int) -> Any:
    functions: list[Any] = [np.sum, np.max, np.min, np.prod, np.mean]
    return _over(functions[reduce_type])(x, axis, keepdim)


@example("sum reduce_sum", _over(np.sum))
@example("mean", _over(np.mean))
@example("max reduce_max amax", _over(np.max))
@example("min amin", _over(np.min))
@example("prod", _over(np.prod, lambda x: 1 + x / 8))
@example("squared_l2_norm", _over(np.sum, np.square))
@example("frobenius_norm", lambda *arguments: np.sqrt(_over(np.sum, np.square)(*arguments)))
def reduction(draw: Draw) -> Arguments:
    shape = draw.shape(0)
    return [draw.floats(shape), draw.axes(len(shape)), draw.flag()]


@example("any", _over(np.any))
@example("all", _over(np.all))
def logical(draw: Draw) -> Arguments:
    x, *attributes = reduction(draw)
    return [x > draw.rng.choice([-9, -3.8, 0, 3.8]), *attributes]


@example("reduce_base", _reduce_base)
def reduce_base(draw: Draw) -> Arguments:
    return [*reduction(draw), draw.choice([4, 0, 1, 2, 3])]


@example("mean_all", np.mean)
@example("nonzero", lambda x: np.argwhere(x > 0))
def full(draw: Draw) -> Arguments:
    return [draw.floats(draw.shape())]


@example("logsumexp", lambda *arguments: np.log(_over(np.sum, np.exp)(*arguments)))
def logsumexp(draw: Draw) -> Arguments:
    x, axis, keepdim = reduction(draw)
    return [x, axis, keepdim, not axis]


def _p_norm(x: Array, porder: float, axis: int, _: float, keepdim: bool, asvector: bool) -> Any:
    if not asvector:
        return np.linalg.norm(x, ord=porder, axis=axis, keepdims=keepdim)
    return np.reshape(np.linalg.norm(x.ravel(), ord=porder), (1,) * x.ndim if keepdim else ())


@example("softmax log_softmax", softmax)
def along(draw: Draw) -> Arguments:
    shape = draw.shape()
    return [draw.floats(shape), draw.axis(len(shape))]


@example("p_norm", _p_norm)
def p_norm(draw: Draw) -> Arguments:
    x, axis = along(draw)
    return [x, draw.choice([2.0, 1.0, 3.0, inf, -inf, 0.0]), axis, 1e-12, draw.flag(), draw.flag()]


def _argsort(x: Array, axis: int, descending: bool, _: bool) -> tuple[Array, Array]:
    indices = np.argsort(-x if descending else x, axis, kind="stable")
    return np.take_along_axis(x, indices, axis), indices


@example("argmax", lambda x, axis, keep, flat: np.argmax(x, None if flat else axis, keepdims=keep))
@example("argmin", lambda x, axis, keep, flat: np.argmin(x, None if flat else axis, keepdims=keep))
@example("argsort", _argsort)
def with_two_flags(draw: Draw) -> Arguments:
    return [*along(draw), draw.flag(), draw.flag()]


@example("cumsum", lambda x, axis, flatten, *_: np.cumsum(x, None if flatten else axis))
def cumsum(draw: Draw) -> Arguments:
    return [*along(draw), draw.choice([False, False, True]), False, False]


def _running(function: np.ufunc) -> Any:
    def run(x: Array, axis: int, _: str) -> tuple[Array, Array]:
        best = function.accumulate(x, axis)
        return best, np.maximum.accumulate(np.where(best == x, np.indices(x.shape)[axis], 0), axis)

    return run


@example("cummax", _running(np.maximum))
@example("cummin", _running(np.minimum))
def cummax(draw: Draw) -> Arguments:
    return [*along(draw), "int64"]


def _topk(x: Array, k: int, axis: int, *_: bool) -> tuple[Array, Array]:
    indices = _argsort(x, axis, True, True)[1].take(range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


@example("topk", _topk)
def topk(draw: Draw) -> Arguments:
    x, axis = along(draw)
    return [x, draw.integer(1, x.shape[axis]), axis, True, True]


def _unique(x: Array, index: bool, inverse: bool, counts: bool, axis: list[int], _: str) -> Any:
    values, *extras = np.unique(x, True, True, True, axis=axis[0] if axis else None)
    asked = zip(extras, (index, inverse, counts), strict=True)
    return values, *(extra.ravel() if wanted else None for extra, wanted in asked)


@example("unique", _unique)
def unique(draw: Draw) -> Arguments:
    x, axis = along(draw)
    return [x, draw.flag(), draw.flag(), draw.flag(), draw.choice([[], [axis]]), "int64"]
