"""FastDeploy's tensor-parallel functions, over `Communicator`.

Where no group is given, they use the one passed to `use_custom_allreduce`, or else fleet's
model-parallel group, or else all ranks. Importing this module registers them for `to_static`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from math import prod
from typing import NamedTuple

from paddle_comm import _frameworks

_frameworks.require("paddle")

import paddle
from paddle.distributed.communication.group import Group

from paddle_comm._calls import Call, may_equal
from paddle_comm._communicator import Communicator
from paddle_comm._groups import model_parallel_group, size_of
from paddle_comm._static import GraphOp

__all__ = [
    "capture_custom_allreduce",
    "custom_ar_clear_ipc_handles",
    "decode_alltoall_transpose",
    "tensor_byte_size",
    "tensor_model_parallel_all_reduce",
    "tensor_model_parallel_all_reduce_custom",
    "use_custom_allreduce",
]


class _CustomAllReduce(NamedTuple):
    group: Group | None
    communicator: Communicator
    max_bytes: int


_custom: _CustomAllReduce | None = None


def tensor_byte_size(tensor: paddle.Tensor) -> int:
    """The bytes of the tensor's elements, found without running an op."""
    return prod(tensor.shape) * tensor.element_size()


def use_custom_allreduce(
    tp_group: Group | None = None, custom_all_reduce_max_bytes: int | None = None
) -> None:
    """Set up the fast paths for a group, in place of any earlier one. All its ranks must call this.

    Args:
        tp_group: By default, fleet's model-parallel group, or all ranks if there is none.
        custom_all_reduce_max_bytes: Larger all-reduces go to Paddle's group. By default, 8 MiB.
    """
    global _custom
    max_bytes = 8 << 20 if custom_all_reduce_max_bytes is None else custom_all_reduce_max_bytes
    group = model_parallel_group() if tp_group is None else tp_group
    previous, _custom = _custom, _CustomAllReduce(group, Communicator(group), max_bytes)
    if previous is not None:
        previous.communicator.close()


@contextmanager
def capture_custom_allreduce() -> Iterator[None]:
    """Bracket a CUDA-graph capture. Neither the CUDA kernels nor NCCL need to prepare for one."""
    yield


def custom_ar_clear_ipc_handles() -> None:
    """Prepare for a new capture. No tensor is ever given an IPC handle, so none needs clearing."""


@paddle.jit.marker.unified
def tensor_model_parallel_all_reduce(
    input_: paddle.Tensor, group_: Group | None = None
) -> paddle.Tensor:
    """Sum over the group, in place, and return `input_`."""
    _require("tensor_model_parallel_all_reduce", "_reg_err")
    if paddle.in_dynamic_mode():
        return _all_reduce(input_, group_)
    _all_reduce_op.overwrite(input_, group_)
    return input_


@paddle.jit.marker.unified
def tensor_model_parallel_all_reduce_custom(input_: paddle.Tensor) -> paddle.Tensor:
    """Sum over the default group, in place and on the compute stream, and return `input_`."""
    _require("tensor_model_parallel_all_reduce_custom", "_reg_err2")
    if paddle.in_dynamic_mode():
        return _all_reduce(input_, None)
    _custom_op.overwrite(input_, None)
    return input_


@paddle.jit.marker.unified
def decode_alltoall_transpose(
    input_: paddle.Tensor, out: paddle.Tensor | None = None
) -> paddle.Tensor:
    """Trade rows for columns among the W ranks of the default group: `[T, h]` to `[T/W, W*h]`.

    On rank r, `out[t, s*h + j]` is rank s's `input_[r*T/W + t, j]`. `out` may alias `input_`.
    """
    _require("decode_alltoall_transpose", "_reg_err")
    shape = _transposed_shape(list(input_.shape), None)
    if out is not None and (out.dtype != input_.dtype or not may_equal(out.shape, shape)):
        raise ValueError(
            f"out must be {input_.dtype} of shape {shape}, not {out.dtype} of {list(out.shape)}"
        )
    if paddle.in_dynamic_mode():
        result = _transpose_checked(input_, None)
    else:
        result = _transpose_op.apply(input_, None)
    if out is None:
        return result
    paddle.assign(result, out)
    return out


def _resolve(group: Group | None) -> Group | None:
    if group is not None:
        return group
    return model_parallel_group() if _custom is None else _custom.group


@cache
def _fallback_communicator(group: Group | None) -> Communicator:
    return Communicator(group, shared_memory=False)


def _all_reduce(tensor: paddle.Tensor, group: Group | None) -> paddle.Tensor:
    group = _resolve(group)
    if _custom is not None and group is _custom.group:
        if tensor_byte_size(tensor) <= _custom.max_bytes:
            return _custom.communicator.all_reduce(tensor)
        if tensor.place.is_cpu_place():  # or a rank under the limit would wait in vain
            _custom.communicator._check_same_call(
                f"Paddle's {Call('all_reduce', tensor).describe()}"
            )
    return _fallback_communicator(group).all_reduce(tensor)


def _all_reduce_a_copy(tensor: paddle.Tensor, group: Group | None) -> paddle.Tensor:
    return _all_reduce(tensor.clone(), group)


def _transposed_shape(shape: list[int], group: Group | None) -> list[int]:
    size = size_of(_resolve(group))
    if len(shape) != 2 or (shape[0] != -1 and shape[0] % size):
        raise ValueError(
            f"decode_alltoall_transpose needs a shape [T, h] with T a multiple of the {size} "
            f"ranks, not {shape}"
        )
    return [max(shape[0] // size, -1), max(shape[1] * size, -1)]  # -1 is a dynamic size


def _transpose(tensor: paddle.Tensor, group: Group | None) -> paddle.Tensor:
    _transposed_shape(list(tensor.shape), group)  # a graph's dynamic sizes are known only now
    return _transpose_checked(tensor, group)


def _transpose_checked(tensor: paddle.Tensor, group: Group | None) -> paddle.Tensor:
    group = _resolve(group)
    is_fast = _custom is not None and group is _custom.group
    communicator = _custom.communicator if _custom and is_fast else _fallback_communicator(group)
    return communicator._all_to_all_transposed(tensor)


def _require(function: str, error_name: str) -> None:
    if (cause := globals().get(error_name)) is not None:
        message = f"{function} is not available. Registration failed with: {cause}"
        raise RuntimeError(message) from cause


for _name in "_reg_err", "_reg_err2":  # left by an earlier import, if this is a reload
    globals().pop(_name, None)

try:
    _all_reduce_op = GraphOp("tensor_model_parallel_all_reduce", _all_reduce_a_copy)
    _transpose_op = GraphOp("decode_alltoall_transpose", _transpose, _transposed_shape)
except Exception as error:
    _reg_err = error

try:
    _custom_op = GraphOp("tensor_model_parallel_all_reduce_custom", _all_reduce_a_copy)
except Exception as error:
    _reg_err2 = error
