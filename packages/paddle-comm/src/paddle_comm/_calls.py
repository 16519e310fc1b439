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

SUM, AVG, MAX, MIN, PROD = range(5)  # These match `Op` in csrc/call.h.
INVALID_OP = -1
OP_NAMES = ("sum", "avg", "max", "min", "prod")
OP_CODES: dict[object, int] = {
    **dict.fromkeys(["sum", ReduceOp.SUM], SUM),
    **dict.fromkeys(["avg", "average", "mean", ReduceOp.AVG], AVG),
    **dict.fromkeys(["max", ReduceOp.MAX], MAX),
    **dict.fromkeys(["min", ReduceOp.MIN], MIN),
    **dict.fromkeys(["prod", "product", ReduceOp.PROD], PROD),
}

_MAX_DIMENSIONS = 9  # Paddle's limit

FLOATS = frozenset({paddle.float16, paddle.bfloat16, paddle.float32, paddle.float64})
_INTEGERS = frozenset(
    getattr(paddle, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
)


class NormOperands(NamedTuple):
    """The extra operands of `all_reduce_rms_norm`."""

    residual: Any
    weight: Any
    epsilon: float


class Splits(NamedTuple):
    """How many rows an all-to-all sends to each rank, and receives from each."""

    sent: tuple[int, ...]
    received: tuple[int, ...]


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
    dst: int | None = None
    splits: Splits | None = None
    only_reads: bool = False  # This rank sends its tensor, and gets no result.

    @property
    def root(self) -> int | None:
        """The call's `dst` or `src`, whichever it has. For a message, that is the other rank."""
        return self.src if self.dst is None else self.dst

    @property
    def is_message(self) -> bool:
        """Whether only two ranks take part."""
        return self.name in ("send", "recv")

    @property
    def nbytes(self) -> int:
        """The bytes that `Communicator.counts` adds."""
        return int(prod(self._compared_shape) * self.tensor.element_size())

    @property
    def options(self) -> dict[str, Any]:
        """The method's keyword arguments. A default `op` or `axis` is left out."""
        options: dict[str, Any] = {}
        if self.op != SUM:
            options["op"] = OP_NAMES[self.op]
        if self.src is not None:
            options["src"] = self.src
        if self.dst is not None:
            options["dst"] = self.dst
        if self.axis != 0:
            options["axis"] = self.axis
        if self.splits is not None:
            options["in_split_sizes"], options["out_split_sizes"] = self.splits
        return options

    def describe(self) -> str:
        """Return the text that ranks compare, in the format of `Call::describe` in C++."""
        dtype, shape = _dtype_name(self.tensor), self._compared_shape
        if self.splits is not None:
            return f"{self.name} on {dtype}[{', '.join(['*', *map(str, shape[1:])])}]"
        options = "".join(f"({name}={value})" for name, value in self.options.items())
        return f"{self.name}{options} on {dtype}{shape}"

    @property
    def _compared_shape(self) -> list[int]:
        """The input's shape. For a scatter it is the shard's, which is all that every rank has."""
        if self.name == "scatter" and self.result_shape is not None:
            return self.result_shape
        return list(self.tensor.shape)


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
            raise invalid(f"the {role} must be {expected}, not {describe_tensor(operand)}")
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


def reduce(size: int, tensor: Any, dst: Any, op: object) -> Call:
    _check_writable("reduce", tensor)
    dst = _rank_in_group("reduce", tensor, "dst", dst, size)
    return Call("reduce", tensor, op=_op_code("reduce", tensor, op), dst=dst)


def reduce_scatter(size: int, tensor: Any, op: object, axis: Any) -> Call:
    name = "reduce_scatter"
    _check_tensor(name, tensor)
    code = _op_code(name, tensor, op)
    shape, axis = _shard_shape(name, tensor, axis, size)
    return Call(name, tensor, result_shape=shape, op=code, axis=axis)


def all_gather(size: int, tensor: Any, axis: Any) -> Call:
    _check_tensor("all_gather", tensor)
    shape, axis = _joined_shape("all_gather", tensor, axis, size)
    return Call("all_gather", tensor, result_shape=shape, axis=axis)


def gather(size: int, tensor: Any, dst: Any, axis: Any, rank: int) -> Call:
    _check_tensor("gather", tensor)
    dst = _rank_in_group("gather", tensor, "dst", dst, size)
    shape, axis = _joined_shape("gather", tensor, axis, size)
    if rank != dst:
        return Call("gather", tensor, axis=axis, dst=dst, only_reads=True)
    return Call("gather", tensor, result_shape=shape, axis=axis, dst=dst)


def scatter(size: int, tensor: Any, src: Any, axis: Any, only_receives: bool) -> Call:
    name = "scatter"
    if tensor is None or (only_receives and not is_eager(tensor)):
        raise TypeError(
            "scatter needs the full tensor on rank src. The other ranks pass one of the same shape "
            "and dtype, or outside a graph, None and out="
        )
    _check_tensor(name, tensor)
    src = _rank_in_group(name, tensor, "src", src, size)
    shape, axis = _shard_shape(name, tensor, axis, 1 if only_receives else size)
    return Call(name, tensor, shape, axis=axis, src=src)


def all_to_all(
    size: int, tensor: Any, in_split_sizes: Any = None, out_split_sizes: Any = None
) -> Call:
    name = "all_to_all"
    _check_tensor(name, tensor)
    shape = list(tensor.shape)
    if not shape or (in_split_sizes is None and shape[0] != DYNAMIC and shape[0] % size):
        reason = f"its first dimension must be a multiple of the {size} ranks"
        raise _invalid_argument(name, tensor, reason)
    if in_split_sizes is None and out_split_sizes is None:
        return Call(name, tensor, result_shape=shape)

    sent = _split_sizes(tensor, "in_split_sizes", in_split_sizes, size)
    received = _split_sizes(tensor, "out_split_sizes", out_split_sizes, size)
    if shape[0] not in (sum(sent), DYNAMIC):
        reason = f"in_split_sizes must add up to its first dimension, and {list(sent)} does not"
        raise _invalid_argument(name, tensor, reason)
    return Call(name, tensor, [sum(received), *shape[1:]], splits=Splits(sent, received))


def all_to_all_transposed(size: int, tensor: Any) -> Call:
    call = all_to_all(size, tensor)
    rows, columns = tensor.shape
    return call._replace(result_shape=[rows // size, columns * size], transposed=True)


def broadcast(size: int, tensor: Any, src: Any) -> Call:
    _check_writable("broadcast", tensor)
    return Call("broadcast", tensor, src=_rank_in_group("broadcast", tensor, "src", src, size))


def send(size: int, tensor: Any, dst: Any, rank: int) -> Call:
    _check_tensor("send", tensor)
    return Call("send", tensor, dst=_peer("send", tensor, "dst", dst, size, rank), only_reads=True)


def recv(size: int, tensor: Any, src: Any, rank: int) -> Call:
    _check_writable("recv", tensor)
    return Call("recv", tensor, src=_peer("recv", tensor, "src", src, size, rank))


def check_out(call: Call, out: Any) -> None:
    """Raise unless `out` can hold the call's result."""
    name, tensor, shape = call.name, call.tensor, call.result_shape
    _check_writable(name, out)
    if out.dtype != tensor.dtype or not shapes_match(out.shape, shape):
        reason = f"out must be {_dtype_name(tensor)}{shape}, not {describe_tensor(out)}"
        raise _invalid_argument(name, tensor, reason)
    if is_eager(tensor) and str(out.place) != str(tensor.place):
        raise _invalid_argument(name, tensor, f"out must be on {tensor.place} too")


def empty(shape: Any, dtype: Any) -> tuple[list[int], Any]:
    """Return the sizes and Paddle's dtype. This call has no tensor, and so no `Call`."""
    sizes = [index(size) for size in shape]
    if min(sizes, default=0) < 0 or len(sizes) > _MAX_DIMENSIONS:
        raise ValueError(
            f"cannot make a tensor of shape {sizes}: it needs at most {_MAX_DIMENSIONS} sizes, "
            "each 0 or more"
        )
    return sizes, paddle.empty([0], dtype).dtype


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


def _shard_shape(name: str, tensor: Any, axis: Any, size: int) -> tuple[list[int], int]:
    """Return the shape of one rank's shard, and the axis counted from the first."""
    shape = list(tensor.shape)
    axis = _normalize_axis(name, tensor, axis, len(shape))
    if shape[axis] != DYNAMIC:
        if shape[axis] % size:
            reason = f"dimension {axis} must be a multiple of the {size} ranks"
            raise _invalid_argument(name, tensor, reason)
        shape[axis] //= size
    return shape, axis


def _joined_shape(name: str, tensor: Any, axis: Any, size: int) -> tuple[list[int], int]:
    """Return the shape of all ranks' tensors together, and the axis counted from the first."""
    shape = list(tensor.shape) or [1]  # 0-D tensors are gathered into a vector.
    axis = _normalize_axis(name, tensor, axis, len(shape))
    if shape[axis] != DYNAMIC:
        shape[axis] *= size
    return shape, axis


def _split_sizes(tensor: Any, role: str, given: Any, size: int) -> tuple[int, ...]:
    """Return the rows for each rank. The default is equal parts of as many rows as `tensor` has."""
    rows = tensor.shape[0]
    if given is None and rows != DYNAMIC and rows % size == 0:
        return (rows // size,) * size
    sizes = () if given is None else tuple(index(count) for count in given)
    if len(sizes) != size or min(sizes) < 0:
        reason = f"{role} must have a count, 0 or more, for each of the {size} ranks, not {given!r}"
        raise _invalid_argument("all_to_all", tensor, reason)
    return sizes


def _rank_in_group(name: str, tensor: Any, role: str, rank: Any, size: int) -> int:
    if not 0 <= index(rank) < size:
        reason = f"{role} is a rank within the group, from 0 to {size - 1}, not {rank}"
        raise _invalid_argument(name, tensor, reason)
    return index(rank)


def _peer(name: str, tensor: Any, role: str, peer: Any, size: int, rank: int) -> int:
    if _rank_in_group(name, tensor, role, peer, size) == rank:
        raise _invalid_argument(name, tensor, f"{role} must be another rank, not this one")
    return index(peer)


def _invalid_argument(name: str, tensor: Any, reason: str) -> ValueError:
    return ValueError(f"cannot {name} on {describe_tensor(tensor)}: {reason}")


def describe_tensor(tensor: Any) -> str:
    return f"{_dtype_name(tensor)}{list(tensor.shape)}"


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype.name).lower()
