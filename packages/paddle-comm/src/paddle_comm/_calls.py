"""Checks each collective's arguments, the same way for every path.

Each function takes the number of ranks and then the arguments of the method that it is named for.
In a graph, a size of -1 is not known yet, and is checked when the graph runs.
"""

from functools import cache
from itertools import combinations
from math import prod
from numbers import Real
from operator import index
from typing import Any, NamedTuple

import paddle
from paddle.distributed import ReduceOp

from paddle_comm._native import PaddleTensors
from paddle_comm._private import allocate, is_initialized

SUM, AVG, MAX, MIN = range(4)  # as in csrc/call.h
OP_NAMES = ("sum", "avg", "max", "min")
OP_CODES: dict[object, int] = {
    **dict.fromkeys(["sum", ReduceOp.SUM], SUM),
    **dict.fromkeys(["avg", "average", "mean", ReduceOp.AVG], AVG),
    **dict.fromkeys(["max", ReduceOp.MAX], MAX),
    **dict.fromkeys(["min", ReduceOp.MIN], MIN),
}

FLOATS = frozenset({paddle.float16, paddle.bfloat16, paddle.float32, paddle.float64})
_INTEGERS = frozenset(
    getattr(paddle, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
)


class Call(NamedTuple):
    """A collective with checked arguments."""

    name: str
    tensor: Any
    result_shape: list[int] | None = None  # None when in place
    op: int = SUM
    axis: int = 0
    src: int | None = None
    norm: tuple[Any, Any, float] | None = None  # residual, weight and epsilon
    transposed: bool = False  # an all-to-all whose blocks end up side by side

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that differ from the defaults."""
        given = {"op": self.op and OP_NAMES[self.op], "axis": self.axis}
        options = {name: value for name, value in given.items() if value}
        return options if self.src is None else {"src": self.src}

    def describe(self) -> str:
        options = "".join(f"({name}={value})" for name, value in self.options.items())
        return f"{self.name}{options} on {_describe(self.tensor)}"


def all_reduce(size: int, tensor: Any, op: object) -> Call:
    _check_writable("all_reduce", tensor)
    return Call("all_reduce", tensor, op=_op_code("all_reduce", tensor, op))


def all_reduce_rms_norm(size: int, tensor: Any, residual: Any, weight: Any, epsilon: Any) -> Call:
    name = "all_reduce_rms_norm"
    _check_writable(name, tensor)
    _check_writable(name, residual)
    _check_tensor(name, weight)
    if tensor.dtype not in FLOATS or not tensor.shape:
        raise _invalid_argument(
            name, tensor, "it needs floats of 16 bits or more, and a last dimension"
        )
    needs = ("residual", residual, tensor.shape), ("weight", weight, tensor.shape[-1:])
    for role, operand, shape in needs:
        if operand.dtype != tensor.dtype or not may_equal(operand.shape, shape):
            wanted = f"{_dtype_name(tensor)}{list(shape)}"
            raise _invalid_argument(
                name, tensor, f"the {role} must be {wanted}, not {_describe(operand)}"
            )
        if is_eager(tensor) and str(operand.place) != str(tensor.place):
            raise _invalid_argument(name, tensor, f"the {role} must be on {tensor.place} too")
    if any(_overlap(*pair) for pair in combinations((tensor, residual, weight), 2)):
        raise _invalid_argument(
            name, tensor, "each operand must have memory of its own, so clone them"
        )
    if paddle.is_grad_enabled() and not (tensor.stop_gradient and residual.stop_gradient):
        remedy = "Call it under paddle.no_grad(), or train with all_reduce and a separate norm"
        raise _invalid_argument(name, tensor, f"it has no gradient. {remedy}")
    if not (isinstance(epsilon, Real) and float(epsilon) >= 0):
        raise _invalid_argument(
            name, tensor, f"epsilon must be a number, 0 or more, not {epsilon!r}"
        )
    return Call(name, tensor, norm=(residual, weight, float(epsilon)))


def reduce_scatter(size: int, tensor: Any, op: object, axis: Any) -> Call:
    _check_tensor("reduce_scatter", tensor)
    code, shape = _op_code("reduce_scatter", tensor, op), list(tensor.shape)
    axis = _axis("reduce_scatter", tensor, axis, len(shape))
    if shape[axis] != -1:
        shape[axis], left = divmod(shape[axis], size)
        if left:
            reason = f"dimension {axis} must be a multiple of the {size} ranks"
            raise _invalid_argument("reduce_scatter", tensor, reason)
    return Call("reduce_scatter", tensor, shape, code, axis)


def all_gather(size: int, tensor: Any, axis: Any) -> Call:
    _check_tensor("all_gather", tensor)
    shape = list(tensor.shape) or [1]
    axis = _axis("all_gather", tensor, axis, len(shape))
    shape[axis] = max(shape[axis] * size, -1)
    return Call("all_gather", tensor, shape, SUM, axis)


def all_to_all(size: int, tensor: Any) -> Call:
    _check_tensor("all_to_all", tensor)
    shape = list(tensor.shape)
    if not shape or (shape[0] != -1 and shape[0] % size):
        reason = f"its first dimension must be a multiple of the {size} ranks"
        raise _invalid_argument("all_to_all", tensor, reason)
    return Call("all_to_all", tensor, shape)


def all_to_all_transposed(size: int, tensor: Any) -> Call:
    call = all_to_all(size, tensor)
    rows, columns = tensor.shape
    return call._replace(result_shape=[rows // size, columns * size], transposed=True)


def broadcast(size: int, tensor: Any, src: Any) -> Call:
    _check_writable("broadcast", tensor)
    if not 0 <= index(src) < size:
        reason = f"src is a rank within the group, from 0 to {size - 1}, not {src}"
        raise _invalid_argument("broadcast", tensor, reason)
    return Call("broadcast", tensor, src=index(src))


@cache
def tensor_reader() -> PaddleTensors:
    return PaddleTensors(paddle.Tensor, allocate, paddle.CPUPlace())


def is_eager(tensor: object) -> bool:
    return isinstance(tensor, paddle.Tensor) and not isinstance(tensor, paddle.pir.Value)


def may_equal(first: Any, second: Any) -> bool:
    """Whether two shapes are equal wherever both are known."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b or -1 in (a, b) for a, b in pairs)


def _check_tensor(name: str, tensor: Any) -> None:
    if isinstance(tensor, paddle.pir.Value):
        return
    if not isinstance(tensor, paddle.Tensor):
        raise TypeError(f"{name} takes Paddle tensors, not {type(tensor).__name__}")
    if tensor.is_dist() or not tensor.is_dense():
        raise TypeError(f"{name} takes dense, local tensors, not sparse or distributed ones")
    if not is_initialized(tensor) and 0 not in tensor.shape:
        raise _invalid_argument(name, tensor, "the tensor has no memory yet")


def _check_writable(name: str, tensor: Any) -> None:
    _check_tensor(name, tensor)
    if is_eager(tensor) and tensor_reader().overlaps_itself(tensor):
        raise _invalid_argument(name, tensor, "its strides let elements share memory, so clone it")


def _overlap(first: Any, second: Any) -> bool:
    if not all(is_eager(it) and is_initialized(it) for it in (first, second)):
        return False
    if first.is_contiguous() and second.is_contiguous():
        low, high = sorted((first, second), key=lambda it: it.data_ptr())
        return bool(high.data_ptr() < low.data_ptr() + prod(low.shape) * low.element_size())
    # Of a strided tensor on a device, only a shared start shows.
    return bool(first.data_ptr() == second.data_ptr()) or tensor_reader().overlap(first, second)


def _op_code(name: str, tensor: Any, op: object) -> int:
    if (code := OP_CODES.get(op)) is None:
        raise _invalid_argument(
            name, tensor, f"op must be one of {', '.join(OP_NAMES)}, not {op!r}"
        )
    if tensor.dtype not in FLOATS:
        if tensor.dtype not in _INTEGERS:
            raise _invalid_argument(
                name, tensor, "cast it to an integer, or to a float of 16 bits or more"
            )
        if code == AVG:
            raise _invalid_argument(
                name, tensor, "an average needs floats. Cast it, or sum and then divide"
            )
    return code


def _axis(name: str, tensor: Any, axis: Any, ndim: int) -> int:
    if not -ndim <= index(axis) < ndim:
        raise _invalid_argument(name, tensor, f"it has no axis {axis}")
    return index(axis) % ndim


def _invalid_argument(name: str, tensor: Any, reason: str) -> ValueError:
    return ValueError(f"cannot {name} on {_describe(tensor)}: {reason}")


def _describe(tensor: Any) -> str:
    return f"{_dtype_name(tensor)}{list(tensor.shape)}"


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype.name).lower()
