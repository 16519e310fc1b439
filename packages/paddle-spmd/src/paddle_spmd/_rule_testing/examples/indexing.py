"""Ops that read or write at the positions in an index tensor."""

from typing import Any

import numpy as np

from paddle_spmd._rule_testing.draw import Draw
from paddle_spmd._rule_testing.examples.registry import Arguments, example, optional, softmax
from paddle_spmd._rule_testing.query import Local
from paddle_spmd._simulator import Array


def _look_up(ids: Array, weight: Array, words: range) -> Array:
    return np.asarray((ids[..., None] == np.array(words)) @ weight)


@example("embedding lookup_table_v2", lambda x, w, *_, local: _look_up(x, w, local.span(1, 0)))
def embedding(draw: Draw) -> Arguments:
    weight = draw.floats(draw.shape(2, 2))
    return [draw.indices(draw.shape(1, 2), len(weight)), weight, -1, False]


@example("c_embedding", lambda w, x, *_, local: _look_up(x, w, local.span(0, 0)))
def c_embedding(draw: Draw) -> Arguments:
    ids, weight, *_ = embedding(draw)
    return [weight, ids, 0, len(weight)]


@example("one_hot", lambda x, classes: np.eye(classes)[x])
def one_hot(draw: Draw) -> Arguments:
    return [draw.indices(draw.shape(), classes := draw.size()), classes]


def _gather(x: Array, index: Array, axis: int) -> Array:
    return np.asarray(x.take(index[:, 0] if index.ndim == 2 else index, axis))


@example("index_select", _gather)
def index_select(draw: Draw) -> Arguments:
    shape = draw.shape()
    axis = draw.axis(len(shape))
    return [draw.floats(shape), draw.indices([draw.size()], shape[axis]), axis]


@example("gather", _gather)
def gather(draw: Draw) -> Arguments:
    x, index, axis = index_select(draw)
    return [x, draw.choice([index, index, index[0, ...], index[:, None]]), axis]


def _coordinates(index: Array) -> tuple[Array, ...]:
    return tuple(np.moveaxis(index, -1, 0))


@example("gather_nd", lambda x, index: x[_coordinates(index)])
def gather_nd(draw: Draw) -> Arguments:
    shape, rows = draw.shape(), draw.shape(0, 2)
    columns = [draw.indices(rows, size) for size in shape[: draw.integer(1, len(shape))]]
    return [draw.floats(shape), np.stack(columns, -1)]


def _put(x: Array, where: Any, values: Array, accumulate: bool) -> Array:
    x = x.copy()
    if accumulate:
        np.add.at(x, where, values)
    else:
        x[where] = values
    return x


@example("scatter_nd_add", lambda x, index, updates: _put(x, _coordinates(index), updates, True))
def scatter_nd_add(draw: Draw) -> Arguments:
    x, index = gather_nd(draw)
    return [x, index, draw.floats(index.shape[:-1] + x.shape[index.shape[-1] :])]


def _scatter(x: Array, index: Array, updates: Array, overwrite: bool) -> Array:
    return _put(_put(x, index, 0 * updates, False), index, updates, not overwrite)


@example("scatter", _scatter)
def scatter(draw: Draw) -> Arguments:
    shape, count = draw.shape(), draw.size()
    updates = draw.floats((count, *shape[1:]))
    return [draw.floats(shape), draw.indices([count], shape[0]), updates, draw.flag()]


@example("index_put", lambda x, indices, *rest: _put(x, tuple(indices), *rest))
def index_put(draw: Draw) -> Arguments:
    shape, count = draw.shape(), draw.size()
    indices = [draw.indices([count], size) for size in shape[: draw.integer(1, len(shape))]]
    value = draw.floats(draw.choice([(count, *shape[len(indices) :]), (1,)]))
    if draw.choice([False, False, False, True]):  # a mask, and perhaps an index after it
        covered = draw.integer(1, len(shape))
        indexed = shape[covered : covered + 1] if draw.flag() else ()
        after = [draw.indices([1], size) for size in indexed]
        indices, value = [draw.floats(shape[:covered]) > 0, *after], draw.floats([1])
    return [draw.floats(shape), indices, value, draw.flag()]


def _alongside(indices: Array, axis: int) -> tuple[Array, ...]:
    """Paddle's kernels do not broadcast: other coordinates are those of the index's element."""
    where: list[Any] = list(np.indices(indices.shape))
    where[axis] = indices
    return tuple(where)


@example("take_along_axis", lambda x, indices, axis: x[_alongside(indices, axis)])
def take_along_axis(draw: Draw) -> Arguments:
    shape = draw.shape()
    axis = draw.axis(len(shape))
    picked = [draw.choice([size, size, size, 1, (size + 1) // 2]) for size in shape]
    picked[axis] = draw.size()
    return [draw.floats(shape), draw.indices(picked, shape[axis]), axis]


def _put_along(x: Array, indices: Array, values: Array, axis: int, how: str, _: bool) -> Array:
    used = values[tuple(map(slice, indices.shape))]
    return _put(x, _alongside(indices, axis), used, how == "add")


@example("put_along_axis", _put_along)
def put_along_axis(draw: Draw) -> Arguments:
    x, indices, axis = take_along_axis(draw)
    values = draw.floats([size + draw.choice([0] * 7 + [1]) for size in indices.shape])
    return [x, indices, values, axis, draw.choice(["assign", "add"]), True]


@example("moe_combine", lambda x, weights, index: (x[index] * weights[..., None]).sum(1))
def moe_combine(draw: Draw) -> Arguments:
    tokens, k, width = draw.shape(3)
    index = draw.indices((tokens, k), tokens * k)
    return [draw.floats((tokens * k, width)), draw.floats((tokens, k)), index]


def _dispatch(x: Array, logits: Array, bias: Array | None, k: int, capacity: int, _: bool) -> Any:
    experts = np.argsort(-logits - (0 if bias is None else bias), kind="stable").take(range(k), 1)
    weights = np.take_along_axis(softmax(logits), experts, 1)
    y = np.zeros((logits.shape[1], capacity, x.shape[1]))
    slots, counts = np.zeros((k, len(logits)), int), np.zeros(len(y), int)
    for (choice, token), expert in np.ndenumerate(experts.T):
        if counts[expert] < capacity:
            y[expert, counts[expert]] = x[token]
            slots[choice, token] = expert * capacity + counts[expert]
        else:
            weights[token, choice] = 0
        counts[expert] += 1
    return y, weights, slots, counts.cumsum(), experts


@example("moe_gate_dispatch", _dispatch)
def moe_gate_dispatch(draw: Draw) -> Arguments:
    tokens, width, experts = draw.shape(3)
    tensors = (
        draw.floats((tokens, width)),
        draw.floats((tokens, experts)),
        optional(draw, (experts,)),
    )
    return [*tensors, draw.integer(1, min(experts, 2)), draw.size(), True]


def _cross_entropy(
    x: Array, label: Array, soft: bool, use_softmax: bool, *rest: Any, local: Local
) -> tuple[Array, Array]:
    axis = rest[-1]
    communicates = use_softmax and not soft and axis % x.ndim == x.ndim - 1
    full = local.gathered(0, axis) if communicates else x
    if communicates and full.shape[axis] % x.shape[axis]:
        raise ValueError("the kernel takes each shard of the classes to have the same size")
    probabilities = softmax(full, axis) if use_softmax else abs(full)
    if soft:
        return probabilities, -(label * np.log(probabilities)).sum(axis, keepdims=True)
    loss = -np.log(probabilities)[_alongside(label, axis)]
    return probabilities.take(local.span(0, axis), axis) if communicates else probabilities, loss


@example("cross_entropy_with_softmax softmax_with_cross_entropy", _cross_entropy)
def cross_entropy(draw: Draw) -> Arguments:
    shape = list(draw.shape(2))
    axis, soft = draw.choice([-1, draw.axis(len(shape))]), draw.choice([False, False, True])
    x, classes = draw.floats(shape), shape[axis]
    shape[axis] = 1
    label = softmax(draw.floats(x.shape), axis) if soft else draw.indices(shape, classes)
    return [x, label, soft, draw.choice([True, True, False]), True, -100, axis]


def _parallel(x: Array, label: Array, *_: int, local: Local) -> tuple[Array, Array]:
    return _cross_entropy(x, label, False, True, -1, local=local)


@example("c_softmax_with_cross_entropy", _parallel)
def parallel_cross_entropy(draw: Draw) -> Arguments:
    *rows, classes = shape = draw.shape(2)
    return [draw.floats(shape), draw.indices((*rows, 1), classes), -100, 0, 1]


def _multi_label(
    x: Array, label: Array, weight: Array, _: int, summed: bool, *ranks: int, local: Local
) -> tuple[Array, Array]:
    probabilities, losses = _parallel(x, label, local=local)
    return probabilities, (losses * weight).sum(-1, keepdims=True) if summed else losses * weight


@example("c_softmax_with_multi_label_cross_entropy", _multi_label)
def multi_label_cross_entropy(draw: Draw) -> Arguments:
    *rows, classes = shape = draw.shape(2)
    label = draw.indices((*rows, draw.size()), classes)
    return [draw.floats(shape), label, draw.floats(label.shape), -100, draw.flag(), 0, 1]


def _smooth(label: Array, prior: Array | None, epsilon: float) -> Array:
    share = 1 / max(label.shape[-1], 1) if prior is None else prior.ravel()
    return (1 - epsilon) * label + epsilon * share


@example("label_smooth", _smooth)
def label_smooth(draw: Draw) -> Arguments:
    shape = draw.shape(2)
    return [draw.floats(shape), optional(draw, (1, shape[-1])), 0.25]
