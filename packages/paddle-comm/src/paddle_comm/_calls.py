"""Validates each collective's arguments, in the same way for every backend.

Each validator takes the number of ranks and then the arguments of the `Communicator` method of the
same name, and returns a `Call`. In a static graph, a size may still be unknown. Such a size is
validated when the graph runs.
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

DYNAMIC = -1
"""The size of a dimension that a static graph does not know yet."""

SUM, AVG, MAX, MIN = range(4)  # These match `Op` in csrc/call.h.
INVALID_OP = -1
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


class NormOperands(NamedTuple):
    """The extra operands of `all_reduce_rms_norm`."""

    residual: Any
    weight: Any
    epsilon: float


class Call(NamedTuple):
    """A collective with validated arguments."""

    name: str
    tensor: Any
    result_shape: list[int] | None = None  # None for an in-place collective
    op: int = SUM
    axis: int = 0
    src: int | None = None
    norm: NormOperands | None = None
    transposed: bool = False  # an all-to-all that joins its blocks along the columns

    @property
    def options(self) -> dict[str, Any]:
        """The method's keyword arguments. A default `op` or `axis` is left out."""
        options: dict[str, Any] = {}
        if self.op != SUM:
            options["op"] = OP_NAMES[self.op]
        if self.axis != 0:
            options["axis"] = self.axis
        if self.src is not None:
            options["src"] = self.src
        return options

    def describe(self) -> str:
        """Return the text that ranks compare, in the format of `Call::describe` in C++."""
        options = "".join(f"({name}={value})" for name, value in self.options.items())
        return f"{self.name}{options} on {_describe(self.tensor)}"


def all_reduce(size: int, tensor: Any, op: object) -> Call:
    _check_writable("all_reduce", tensor)
    return Call("all_reduce", tensor, op=_op_code("all_reduce", tensor, op))


def all_reduce_rms_norm(size: int, tensor: Any, residual: Any, weight: Any, epsilon: Any) -> Call:
    name = "all_reduce_rms_norm"

    def invalid(reason: str) -> ValueError:
        return _invalid_argument(name, tensor, reason)

    _check_writable(name, tensor)
    _check_writable(name, residual)
    _check_tensor(name, weight)
    if tensor.dtype not in FLOATS or not tensor.shape:
        raise invalid("it needs floats of 16 bits or more, and a last dimension")
    operands = ("residual", residual, tensor.shape), ("weight", weight, tensor.shape[-1:])
    for role, operand, shape in operands:
        if operand.dtype != tensor.dtype or not shapes_match(operand.shape, shape):
            expected = f"{_dtype_name(tensor)}{list(shape)}"
            raise invalid(f"the {role} must be {expected}, not {_describe(operand)}")
        if is_eager(tensor) and str(operand.place) != str(tensor.place):
            raise invalid(f"the {role} must be on {tensor.place} too")
    if any(_overlap(*pair) for pair in combinations((tensor, residual, weight), 2)):
        raise invalid("each operand must have memory of its own, so clone them")
    if paddle.is_grad_enabled() and not (tensor.stop_gradient and residual.stop_gradient):
        raise invalid(
            "it has no gradient. Call it under paddle.no_grad(), or train with all_reduce and a "
            "separate norm"
        )
    if not (isinstance(epsilon, Real) and float(epsilon) >= 0):
        raise invalid(f"epsilon must be a number, 0 or more, not {epsilon!r}")
    return Call(name, tensor, norm=NormOperands(residual, weight, float(epsilon)))


def reduce_scatter(size: int, tensor: Any, op: object, axis: Any) -> Call:
    name = "reduce_scatter"
    _check_tensor(name, tensor)
    code = _op_code(name, tensor, op)
    shape = list(tensor.shape)
    axis = _normalize_axis(name, tensor, axis, len(shape))
    if shape[axis] != DYNAMIC:
        if shape[axis] % size:
            reason = f"dimension {axis} must be a multiple of the {size} ranks"
            raise _invalid_argument(name, tensor, reason)
        shape[axis] //= size
    return Call(name, tensor, result_shape=shape, op=code, axis=axis)


def all_gather(size: int, tensor: Any, axis: Any) -> Call:
    _check_tensor("all_gather", tensor)
    shape = list(tensor.shape) or [1]  # 0-D tensors are gathered into a vector.
    axis = _normalize_axis("all_gather", tensor, axis, len(shape))
    if shape[axis] != DYNAMIC:
        shape[axis] *= size
    return Call("all_gather", tensor, result_shape=shape, axis=axis)


def all_to_all(size: int, tensor: Any) -> Call:
    _check_tensor("all_to_all", tensor)
    shape = list(tensor.shape)
    if not shape or (shape[0] != DYNAMIC and shape[0] % size):
        reason = f"its first dimension must be a multiple of the {size} ranks"
        raise _invalid_argument("all_to_all", tensor, reason)
    return Call("all_to_all", tensor, result_shape=shape)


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
    """Return the object through which the C++ core reads and allocates Paddle's tensors."""
    return PaddleTensors(paddle.Tensor, allocate, paddle.CPUPlace())


def is_eager(tensor: object) -> bool:
    """Return whether this is a real tensor, as opposed to a value in a static graph."""
    return isinstance(tensor, paddle.Tensor) and not isinstance(tensor, paddle.pir.Value)


def shapes_match(first: Any, second: Any) -> bool:
    """Return whether two shapes are equal wherever both are known."""
    if len(first) != len(second):
        return False
    return all(a == b or DYNAMIC in (a, b) for a, b in zip(first, second, strict=True))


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
    if not all(is_eager(tensor) and is_initialized(tensor) for tensor in (first, second)):
        return False
    if first.is_contiguous() and second.is_contiguous():
        low, high = sorted((first, second), key=lambda tensor: tensor.data_ptr())
        return bool(high.data_ptr() < low.data_ptr() + prod(low.shape) * low.element_size())
    # The core reads only CPU tensors, so for strided GPU tensors this detects only a shared start.
    return bool(first.data_ptr() == second.data_ptr()) or tensor_reader().overlap(first, second)


def _op_code(name: str, tensor: Any, op: object) -> int:
    code = OP_CODES.get(op, INVALID_OP)
    if code == INVALID_OP:
        reason = f"op must be one of {', '.join(OP_NAMES)}, not {op!r}"
    elif tensor.dtype not in FLOATS and tensor.dtype not in _INTEGERS:
        reason = "cast it to an integer, or to a float of 16 bits or more"
    elif code == AVG and tensor.dtype not in FLOATS:
        reason = "an average needs floats. Cast it, or sum and then divide"
    else:
        return code
    raise _invalid_argument(name, tensor, reason)


def _normalize_axis(name: str, tensor: Any, axis: Any, ndim: int) -> int:
    if not -ndim <= index(axis) < ndim:
        raise _invalid_argument(name, tensor, f"it has no axis {axis}")
    return index(axis) % ndim


def _invalid_argument(name: str, tensor: Any, reason: str) -> ValueError:
    return ValueError(f"cannot {name} on {_describe(tensor)}: {reason}")


def _describe(tensor: Any) -> str:
    return f"{_dtype_name(tensor)}{list(tensor.shape)}"


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype.name).lower()
