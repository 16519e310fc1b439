"""Computes the small tensors, such as sizes and axes, that are known before a run."""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import numpy as np

from paddle_spmd._graph import Operand, Value, all_values, values_in

READS_ONLY_SIZES = ("numel", "shape", "shape64")
_MAX_ELEMENTS = 16


def _scale(x: Any, scale: Any, bias: float, bias_after_scale: bool) -> Any:
    return x * scale + bias if bias_after_scale else (x + bias) * scale


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("assign", "cast", "reshape", "squeeze", "unsqueeze"), lambda x, **_: x),
    "add": lambda x, y: x + y,
    "assign_value_": lambda values, **_: values,
    "concat": lambda x, **_: np.concatenate(x),
    "divide": lambda x, y: x / y,
    "floor_divide": lambda x, y: x // y,
    "maximum": lambda x, y: np.maximum(x, y),
    "minimum": lambda x, y: np.minimum(x, y),
    "multiply": lambda x, y: x * y,
    "remainder": lambda x, y: x % y,
    "scale": _scale,
    "slice": lambda input, starts, ends, **_: input.ravel()[starts.item() : ends.item()],
    "stack": lambda x, **_: np.stack(x),
    "subtract": lambda x, y: x - y,
}


def fold(
    name: str, operands: Mapping[str, Operand], attributes: Mapping[str, Any], result: Value
) -> Any:
    """Return the `constant` of an op's only result, or None if it is not known."""
    if name in ("full", "full_int_array"):
        value = attributes["value"]
        return int(value) if isinstance(value, float) and value.is_integer() else value
    if name == "full_with_tensor":
        value = all_values(operands)[0].constant
        return value[0] if isinstance(value, list) else value
    if name in READS_ONLY_SIZES:
        shape = all_values(operands)[0].shape
        if -1 in shape:
            return None
        return prod(shape) if name == "numel" else list(shape)
    if name not in _ARITHMETIC or not _is_small(result):
        return None
    if not all(value.constant is not None and _is_small(value) for value in all_values(operands)):
        return None
    arrays = {
        key: _array(item) if isinstance(item, Value) else list(map(_array, values_in(item)))
        for key, item in operands.items()
    }
    with np.errstate(all="ignore"):
        answer = np.asarray(_ARITHMETIC[name](**arrays, **attributes))
        return answer.astype(result.dtype).reshape(result.shape).tolist()


def _is_small(value: Value) -> bool:
    return (
        len(value.shape) <= 1
        and 0 < prod(value.shape) <= _MAX_ELEMENTS
        and value.dtype in ("int32", "int64", "float32", "float64")
    )


def _array(value: Value) -> Any:
    return np.broadcast_to(np.asarray(value.constant).astype(value.dtype), value.shape)
