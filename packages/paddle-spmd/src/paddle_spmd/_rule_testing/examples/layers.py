"""Normalization and attention."""

from math import prod
from typing import Any

import numpy as np

from paddle_spmd._rule_testing.draw import Draw
from paddle_spmd._rule_testing.examples.registry import Arguments, example, optional, softmax
from paddle_spmd._simulator import Array


def _standardize(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    return (x - mean) / np.sqrt(variance + 1e-5), mean.squeeze(axes), variance.squeeze(axes)


def _affine(x: Array, scale: Array | None, bias: Array | None, shape: tuple[int, ...]) -> Array:
    x = x if scale is None else x * scale.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _per_channel(x: Array) -> tuple[int, ...]:
    return x.shape[1], *[1] * (x.ndim - 2)


def _layer_norm(x: Array, scale: Any, bias: Any, _: float, begin: int) -> Any:
    y, mean, variance = _standardize(x, tuple(range(begin, x.ndim)))
    return _affine(y, scale, bias, x.shape[begin:]), mean, variance


@example("layer_norm", _layer_norm)
def layer_norm(draw: Draw) -> Arguments:
    shape = draw.shape(2, 4)
    begin = draw.integer(1, len(shape) - 1)
    affine = [optional(draw, (prod(shape[begin:]),)) for _ in "sb"]
    return [draw.floats(shape), *affine, 1e-5, begin]


def _rms_norm(x: Array, scale: Array, epsilon: float) -> tuple[Array, Array]:
    inverse = (np.square(x).mean(-1) + epsilon) ** -0.5
    return _affine(x * inverse[..., None], scale, None, x.shape[-1:]), inverse


@example("fused_rms_norm", _rms_norm)
def rms_norm(draw: Draw) -> Arguments:
    shape = draw.shape(2)
    return [draw.floats(shape), draw.floats(shape[-1:]), 1e-5]


def _batch_norm(
    x: Array, mean: Array, variance: Array, scale: Any, bias: Any, is_test: bool
) -> Any:
    y, *statistics = _standardize(x, (0, *range(2, x.ndim)))
    if is_test:
        inverse = (abs(variance) + 1e-5) ** -0.5
        y, statistics = _affine(x, inverse, -mean * inverse, _per_channel(x)), [mean, variance]
    running = [
        old.reshape(new.shape) + new for old, new in zip((mean, variance), statistics, strict=True)
    ]
    return _affine(y, scale, bias, _per_channel(x)), *running, *statistics, np.zeros(1, int)


@example("batch_norm", _batch_norm)
def batch_norm(draw: Draw) -> Arguments:
    shape = draw.shape(2, 4)
    return [draw.floats(shape), *(draw.floats(shape[1:2]) for _ in "mvsb"), draw.flag()]


def _instance_norm(x: Array, scale: Any, bias: Any, _: float) -> Any:
    y, mean, variance = _standardize(x, tuple(range(2, x.ndim)))
    return _affine(y, scale, bias, _per_channel(x)), mean, variance


@example("instance_norm", _instance_norm)
def instance_norm(draw: Draw) -> Arguments:
    shape = draw.shape(3, 4)
    return [draw.floats(shape), optional(draw, shape[1:2]), optional(draw, shape[1:2]), 1e-5]


def _group_norm(x: Array, scale: Any, bias: Any, _: float, groups: int) -> Any:
    y, mean, variance = _standardize(x.reshape(len(x), groups, prod(x.shape[1:]) // groups), (2,))
    return _affine(y.reshape(x.shape), scale, bias, _per_channel(x)), mean, variance


@example("group_norm", _group_norm)
def group_norm(draw: Draw) -> Arguments:
    arguments = instance_norm(draw)
    channels = arguments[0].shape[1]
    return [*arguments, draw.choice([n for n in range(1, channels + 1) if channels % n == 0])]


def _attend(q: Array, k: Array, v: Array, _: None, mask: Any, *attributes: Any) -> Any:
    sharing = q.shape[2] // k.shape[2] if k.shape[2] else 1
    scores = np.einsum("bqhd,bkhd->bhqk", q, k.repeat(sharing, 2)) / 8
    scores += 0 if mask is None else mask
    if attributes[1]:  # causal
        scores = np.where(np.tril(np.ones(scores.shape[2:])), scores, -np.inf)
    weights = softmax(scores)
    out = np.einsum("bhqk,bkhd->bqhd", weights, v.repeat(sharing, 2))
    return out, weights, np.log(np.exp(scores).sum(-1)), None


@example("flash_attention flash_attn", _attend)
def flash_attention(draw: Draw) -> Arguments:
    (batch, length, heads), width = draw.shape(3), draw.choice([2, 4])
    sharing, causal = draw.choice([1, 1, 2]), draw.flag()
    q, k, v = (draw.floats((batch, length, n, width)) for n in (heads * sharing, heads, heads))
    mask = None if causal else optional(draw, (batch, draw.choice([1, q.shape[2]]), length, length))
    return [q, k, v, None, mask, 0.0, causal, False, False]


def _rotate(q: Array, k: Any, v: Any, sin: Any, cos: Any, ids: Any, *attributes: Any) -> Any:
    order = (1, 0, 2, 3) if attributes[1] else (0, 1, 2, 3)  # time_major
    _, length, _, width = q.transpose(order).shape
    if sin is None:
        angles = np.outer(range(length), np.arange(width) + 1)
        sin, cos = np.sin(angles), np.cos(angles)
    rows = np.arange(length)[None] if ids is None else ids
    sin, cos = ((t if t.ndim == 2 else t[0, :, 0])[rows][:, :, None] for t in (sin, cos))
    turned = (x if x is None else x.transpose(order) for x in (q, k, v))
    return [x if x is None else (x * cos + x[..., ::-1] * sin).transpose(order) for x in turned]


@example("fused_rotary_position_embedding", _rotate)
def rotary_embedding(draw: Draw) -> Arguments:
    (batch, length, heads), time_major = draw.shape(3), draw.flag()
    rows = (length, batch) if time_major else (batch, length)
    q = draw.floats((*rows, heads * draw.choice([1, 1, 2]), 4))
    k = optional(draw, (*rows, heads, 4))
    v = None if k is None else optional(draw, k.shape)
    sin = optional(draw, draw.choice([(1, length, 1, 4), (length, 4)]))
    cos = None if sin is None else draw.floats(sin.shape)
    ids = None if sin is None else draw.choice([None, draw.indices((batch, length), length)])
    return [q, k, v, sin, cos, ids, True, time_major, 10000.0]
