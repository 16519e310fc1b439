"""Computes the fused ops that have only GPU kernels from plain ops, for `verify`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F

from paddle_spmd import _private
from paddle_spmd._graph import Op, values_in

_Tensors = Mapping[str, Any]


def _attention(op: Op, given: _Tensors) -> dict[str, Any]:
    q, k, v = (given[name].transpose([0, 2, 1, 3]) for name in "qkv")
    heads, rows, columns = q.shape[1], q.shape[2], k.shape[2]
    k, v = (x.repeat_interleave(heads // x.shape[1], axis=1) for x in (k, v))
    scores = q @ k.transpose([0, 1, 3, 2]) / q.shape[-1] ** 0.5
    if "attn_mask" in given:
        scores = scores + given["attn_mask"]
    row = np.arange(rows)[:, None]
    is_hidden = (row + columns - rows < np.arange(columns)) & op.attributes["causal"]
    if "startend_row_indices" in given:
        bounds = given["startend_row_indices"].numpy()
        bounds = np.repeat(bounds, heads // bounds.shape[1], axis=1)
        is_hidden = is_hidden | _hidden_by(bounds, row, causal=op.attributes["causal"])
    scores = scores + paddle.to_tensor(np.where(is_hidden, -30.0, 0.0), scores.dtype)
    return {"out": (F.softmax(scores) @ v).transpose([0, 2, 1, 3])}


def _hidden_by(bounds: Any, row: Any, *, causal: bool) -> Any:
    """Each key has the first rows, and perhaps the ends, of the ranges that cannot see it."""
    first, *rest = (bounds[:, :, None, :, index] for index in range(bounds.shape[-1]))
    if not rest:
        return row >= first
    if len(rest) == 1:
        return (row >= first) & (row < rest[0]) if causal else (row >= first) | (row < rest[0])
    return ((row >= first) & (row < rest[0])) | ((row >= rest[1]) & (row < rest[2]))


def _rms_norm(op: Op, given: _Tensors) -> dict[str, Any]:
    x, axes = given["x"], list(range(-len(op.attributes.get("normalized_shape") or [0]), 0))
    inverse = paddle.rsqrt((x * x).mean(axes, keepdim=True) + op.attributes["epsilon"])
    return {"y": x * inverse * given.get("scale", 1), "invvar": inverse.squeeze(axes)}


def _rotary(op: Op, given: _Tensors) -> dict[str, Any]:
    is_time_major, is_interleaved = (
        op.attributes[k] for k in ("time_major", "use_neox_rotary_style")
    )
    results = {}
    for name in filter(given.__contains__, "qkv"):
        x = given[name].transpose([1, 0, 2, 3]) if is_time_major else given[name]
        length, width = x.shape[1], x.shape[3]
        if "sin" in given:
            sin, cos = (
                given[key].reshape([-1, *_table_shape(given[key])]) for key in ("sin", "cos")
            )
        else:
            rates = op.attributes["rotary_emb_base"] ** -(np.arange(width) // 2 * 2 / width)
            angles = paddle.to_tensor(np.arange(length)[None, :, None, None] * rates, x.dtype)
            sin, cos = angles.sin(), angles.cos()
        if "position_ids" in given:
            sin, cos = (table[0][given["position_ids"]] for table in (sin, cos))
        if is_interleaved:
            swapped = paddle.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
        else:
            swapped = paddle.concat([-x[..., width // 2 :], x[..., : width // 2]], -1)
        turned = x * cos[:, :length] + swapped * sin[:, :length]
        results[f"out_{name}"] = turned.transpose([1, 0, 2, 3]) if is_time_major else turned
    return results


def _table_shape(table: Any) -> list[int]:
    return [table.shape[1 if table.ndim == 4 else 0], 1, table.shape[-1]]


REFERENCES: dict[str, Callable[[Op, _Tensors], dict[str, Any]]] = {
    "flash_attn": _attention,
    "flashmask_attention": _attention,
    "rms_norm": _rms_norm,
    "fused_rms_norm_ext": _rms_norm,
    "fused_rotary_position_embedding": _rotary,
}


def compute(op: Op, forward: Op, arrays: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    """Run `forward`, or its gradient if `op` is that. Results that are left out are workspaces."""
    with _private.ordinary_mode():
        tensors = {
            name: paddle.to_tensor(listed[0], stop_gradient=listed[0].dtype.kind != "f")
            for name, listed in arrays.items()
            if listed
        }
        given = {}
        for name, item in forward.operands.items():
            # The gradient of a linear op is not given its operand, which may then be anything.
            like = tensors.get(name, tensors.get(f"out_{name}_grad"))
            if like is not None and values_in(item):
                given[name] = like.detach()
                given[name].stop_gradient = like.stop_gradient
        results = REFERENCES[forward.name](forward, given)
        if op is not forward:
            incoming = {name: tensors.get(f"{name}_grad") for name in results}
            total = sum((results[name] * x).sum() for name, x in incoming.items() if x is not None)
            names = [name for name in given if op.results.get(f"{name}_grad")]
            gradients = paddle.grad(total, [given[name] for name in names], allow_unused=True)
            results = {f"{name}_grad": x for name, x in zip(names, gradients, strict=True)}
        return {name: [x.numpy()] for name, x in results.items() if x is not None}
