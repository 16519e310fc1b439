"""Runs one op of a graph with Paddle's CPU kernels, on full tensors or on shards."""

import json
from collections.abc import Mapping
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np
import paddle

from paddle_spmd import _private
from paddle_spmd._graph import RESHARD, Op, Operand, Value, all_values, forward_op_of, values_in
from paddle_spmd._pir import fused_references
from paddle_spmd._pir.builder import append, attribute_operands, unpacked
from paddle_spmd._pir.quiet import quiet
from paddle_spmd._pir.reader import Handle

_RANDOM = (
    *("bernoulli", "empty", "empty_like", "exponential", "gaussian", "multinomial", "poisson"),
    *("randint", "randperm", "truncated_gaussian_random", "uniform"),
)


def run(
    op: Op, operands: Mapping[str, Any], shapes: Mapping[str, Any] = {}, *, floats: str = "float32"
) -> dict[str, Any]:
    """Compute an op's results, as one device would from what it holds.

    Nothing is random: dropout keeps everything, and a random tensor is all 0.5, or 0 if integer.

    Args:
        op: Any op of a graph. A gradient op needs only its own operands, like any other.
        operands: By name, an array, a sequence of arrays, or None, as in `op.operands`. A
            constant may be left out.
        shapes: By name, each result's shape, or sequence of shapes. By default, the full shapes.
        floats: The narrowest float to compute in: `float32` or `float64`.

    Returns:
        By name, an array, a tuple of arrays, or None, as in `op.results`.
    """
    wanted = {
        name: _listed(item, shapes[name]) if name in shapes else [v.shape for v in values_in(item)]
        for name, item in op.results.items()
    }
    arrays = _arrays(op, operands, floats)
    computed = _compute(op, arrays, wanted, floats) if _needs_kernel(op, arrays, wanted) else {}
    if op.name == "einsum":  # its gradient reads the operands from here, and not from a cache
        computed["xshape"] = arrays["x"]
    results = {}
    for name, item in op.results.items():
        filled = []
        for value, shape, array in zip_longest(
            values_in(item), wanted[name], computed.get(name, ())
        ):
            if array is None or 0 in shape:
                array = _filler(op, value, shape)
            filled.append(array.astype(_widened(value.dtype, floats)))
        results[name] = _packed(item, filled)
    return results


def _needs_kernel(op: Op, arrays: Mapping[str, list[Any]], wanted: Mapping[str, list[Any]]) -> bool:
    if op.name in _RANDOM or all(value.constant is not None for value in all_values(op.results)):
        return False
    # Gradient kernels fail on empty shards, whose contribution is zero.
    incoming = [x for name, listed in arrays.items() if name.endswith("_grad") for x in listed]
    if incoming and not any(array.size for array in incoming):
        return False
    return not all(0 in shape for listed in wanted.values() for shape in listed)


def _arrays(op: Op, operands: Mapping[str, Any], floats: str) -> dict[str, list[Any]]:
    arrays: dict[str, list[Any]] = {}
    for name, item in op.operands.items():
        values = values_in(item)
        if operands.get(name) is not None:
            given = _listed(item, operands[name])
        elif all(value.constant is not None for value in values):
            given = [np.broadcast_to(value.constant, value.shape) for value in values]
        else:
            raise ValueError(f"{op.name} needs its operand {name!r}")
        arrays[name] = [
            np.array(array, _widened(value.dtype, floats), order="C")
            for array, value in zip(given, values, strict=True)
        ]
    return arrays


def _filler(op: Op, value: Value, shape: Any) -> Any:
    """Make a result that no kernel computes, such as scratch space that only GPUs use."""
    fill = value.constant
    if fill is None:
        fill = 0.5 if op.name in _RANDOM else 0
    return np.full([max(size, 0) for size in shape], fill)


def _compute(
    op: Op, arrays: dict[str, list[Any]], wanted: Mapping[str, list[Any]], floats: str
) -> dict[str, list[Any]]:
    forward = forward_op_of(op) or op
    if forward.name == RESHARD:
        return dict(zip(op.results, arrays.values(), strict=True))
    if forward.name in fused_references.REFERENCES:
        return fused_references.compute(op, forward, arrays)
    settings = dict(forward.attributes)
    for name in attribute_operands(forward):
        if name in arrays:
            settings[name] = np.concatenate([x.ravel() for x in arrays.pop(name)]).tolist()
        else:
            settings[name] = values_in(forward.operands[name])[0].constant
    shapes = {name: [array.shape for array in listed] for name, listed in arrays.items()}
    settings |= _local_settings(forward, settings, {**shapes, **wanted})
    if "dtype" in settings:
        settings["dtype"] = _widened(settings["dtype"], floats)
    with _private.static_mode():
        return _kernel(op, json.dumps([settings, shapes]), floats)(arrays)


def _local_settings(
    op: Op, settings: Mapping[str, Any], shapes: Mapping[str, list[Any]]
) -> dict[str, Any]:
    """Return the attributes that differ on one device: global sizes, and the dropout rate."""

    def local(name: str) -> list[Any]:
        return shapes.get(name) or shapes.get(f"{name}_grad") or []

    changed: dict[str, Any] = {}
    results = local(next(iter(op.results)))
    for name in ("shape", "target_shape"):
        # An op with `values` takes their shape. A size that depends on the data is left to the op.
        if name in settings and "values" not in settings and results and -1 not in results[0]:
            changed[name] = list(results[0])
    if "sections" in settings:
        changed["sections"] = [shape[int(settings["axis"][0])] for shape in results]
    if "groups" in settings and "filter" in op.operands and "transpose" not in op.name:
        channels = local("input")[0][1 if settings["data_format"].startswith("NC") else -1]
        changed["groups"] = channels // local("filter")[0][1]
    if "dropout" in op.name and "p" in settings and not settings.get("is_test"):
        changed["p"] = 0.0
    return changed


@lru_cache(maxsize=8)  # small: devices run one op in turn, and each executor holds threads
def _kernel(op: Op, description: str, floats: str) -> "_Kernel":
    settings, shapes = json.loads(description)
    return _Kernel(op, settings, shapes, floats)


class _Kernel:
    """A program of one op. Paddle's eager functions would not return what gradients need."""

    def __init__(
        self, op: Op, settings: Mapping[str, Any], shapes: Mapping[str, list[Any]], floats: str
    ) -> None:
        self.program, self.scope = paddle.static.Program(), paddle.static.Scope()
        self.executor = paddle.static.Executor(paddle.CPUPlace())
        with quiet(), _private.building(self.program):
            fed = {
                name: _placeholders(name, op.operands[name], listed, floats)
                for name, listed in shapes.items()
            }
            if forward := forward_op_of(op):
                handle = _append_gradient(op, forward, settings, fed, floats)
            else:
                packed = {name: _packed(op.operands[name], x) for name, x in fed.items()}
                handle = append(op, {**settings, **packed})
        self.results = dict(zip(op.results, map(unpacked, handle.results()), strict=True))

    def __call__(self, arrays: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
        feed = {f"{name}.{i}": x for name, listed in arrays.items() for i, x in enumerate(listed)}
        fetch = [handle for listed in self.results.values() for handle in listed]
        with quiet():
            fetched = iter(
                self.executor.run(self.program, feed, fetch, scope=self.scope, return_numpy=False)
            )
        return {
            name: [_private.to_array(next(fetched)) for _ in listed]
            for name, listed in self.results.items()
        }


def _append_gradient(
    op: Op, forward: Op, settings: Mapping[str, Any], fed: Mapping[str, list[Handle]], floats: str
) -> Handle:
    """Differentiate a copy of `forward`, which is built in a scratch program and never run."""
    scratch_program, attributes = paddle.static.Program(), attribute_operands(forward)
    is_resized = not settings.keys().isdisjoint(("shape", "target_shape", "groups"))
    with _private.building(scratch_program):
        arguments = dict(settings)
        for name, item in forward.operands.items():
            if name not in attributes:
                full_shapes = [value.shape for value in values_in(item)]
                shapes = [x.shape for x in fed[name]] if is_resized and name in fed else full_shapes
                arguments[name] = _packed(item, _placeholders(name, item, shapes, floats))
        copy = append(forward, arguments)

    operands = []
    for name, source in zip(forward.operands, copy.operands_source(), strict=True):
        if name in attributes:
            operands.append([_move_to_current_program(source)])
        else:
            operands.append(
                fed.get(name) or _listed(forward.operands[name], arguments[name]) or [source]
            )
    results = {
        name: unpacked(result) or [result]
        for name, result in zip(forward.results, copy.results(), strict=True)
    }
    saved = {name: fed.get(name) or unused for name, unused in results.items()}
    if forward.name == "einsum":  # its cache has no declared shape to shard, and is optional
        saved["inner_cache"] = []
    _private.append_vjp(
        copy,
        operands,
        list(saved.values()),
        [fed.get(f"{name}_grad") or unused for name, unused in results.items()],
        [
            [op.results.get(f"{name}_grad") is None] * len(listed)
            for name, listed, flag in zip(
                forward.operands, operands, copy.get_input_grad_semantics(), strict=True
            )
            if flag
        ],
    )
    appended = paddle.static.default_main_program().global_block().ops
    return next(handle for handle in appended if handle.name().endswith("_grad"))


def _move_to_current_program(constant: Handle) -> Handle:
    paddle.static.default_main_program().global_block().move_op_to_block_end(
        constant.get_defining_op()
    )
    return constant


def _placeholders(name: str, operand: Operand, shapes: list[Any], floats: str) -> list[Handle]:
    return [
        paddle.static.data(f"{name}.{index}", shape, _widened(value.dtype, floats))
        for index, (value, shape) in enumerate(zip(values_in(operand), shapes, strict=True))
    ]


def _widened(dtype: str, floats: str) -> str:
    return floats if "float" in dtype and dtype != "float64" else dtype


def _listed(operand: Operand, item: Any) -> list[Any]:
    """Return `item`, which has the structure of `operand`, as a flat list."""
    if operand is None:
        return []
    return [item] if isinstance(operand, Value) else list(item)


def _packed(operand: Operand, items: list[Any]) -> Any:
    """Return a flat list in the structure of `operand`."""
    if operand is None:
        return None
    return items[0] if isinstance(operand, Value) else tuple(items)
