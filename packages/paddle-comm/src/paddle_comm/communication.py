"""FastDeploy's tensor-parallel functions, built on `Communicator`.

The default group is the one passed to `use_custom_allreduce`, or else fleet's model-parallel group,
or else all ranks. Importing this module registers the collectives as ops for `to_static`.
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

from paddle_comm._calls import DYNAMIC, Call, shapes_match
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

_DEFAULT_MAX_BYTES = 8 << 20


class _CustomAllReduce(NamedTuple):
    """The state that `use_custom_allreduce` sets up."""

    group: Group | None
    communicator: Communicator
    max_bytes: int


_custom: _CustomAllReduce | None = None


def tensor_byte_size(tensor: paddle.Tensor) -> int:
    """Return the size of a tensor's elements, without running an op.

    Args:
        tensor: A tensor of any dtype.

    Returns:
        The product of the shape and the element size, in bytes.

    Example:
        ```python
        import paddle
        from paddle_comm import communication

        print(communication.tensor_byte_size(paddle.ones([2, 3], "float16")))  # 12
        ```
    """
    return prod(tensor.shape) * tensor.element_size()


def use_custom_allreduce(
    tp_group: Group | None = None, custom_all_reduce_max_bytes: int | None = None
) -> None:
    """Set up shared memory and any CUDA kernels for a group, and make it the default group.

    Every rank of the group must call this. It replaces the setup of an earlier call. Without it,
    this module's collectives use Paddle's process group.

    Args:
        tp_group: The group. The default is fleet's model-parallel group, or else all ranks.
        custom_all_reduce_max_bytes: Larger all-reduces use Paddle's process group. The default is
            8 MiB.

    Raises:
        CommError: This rank is not in the group, a launched job has not called
            `init_parallel_env`, or the ranks could not reach each other.
        TypeError: `tp_group` is not a Paddle group.
        ValueError: A rank has an invalid `PADDLE_COMM_ISA` or `PADDLE_COMM_GPU`.

    Example:
        ```python
        import paddle
        from paddle_comm import communication

        paddle.distributed.init_parallel_env()  # on two ranks
        communication.use_custom_allreduce(custom_all_reduce_max_bytes=64 << 20)
        x = communication.tensor_model_parallel_all_reduce(paddle.ones([2]))
        print(x.tolist())  # [2.0, 2.0]
        ```
    """
    global _custom
    max_bytes = custom_all_reduce_max_bytes
    if max_bytes is None:
        max_bytes = _DEFAULT_MAX_BYTES
    group = model_parallel_group() if tp_group is None else tp_group
    previous, _custom = _custom, _CustomAllReduce(group, Communicator(group), max_bytes)
    if previous is not None:
        previous.communicator.close()


@contextmanager
def capture_custom_allreduce() -> Iterator[None]:
    """Wrap the capture of a CUDA graph, as FastDeploy requires.

    This does nothing, since neither the CUDA kernels nor NCCL need to prepare for a capture.

    Yields:
        None.

    Example:
        ```python
        import paddle
        from paddle_comm import communication

        with communication.capture_custom_allreduce():
            x = communication.tensor_model_parallel_all_reduce(paddle.ones([2]))
        print(x.tolist())  # [1.0, 1.0]
        ```
    """
    yield


def custom_ar_clear_ipc_handles() -> None:
    """Prepare for a new capture of a CUDA graph, as FastDeploy requires.

    This does nothing, since paddle-comm never creates an IPC handle for a caller's tensor.

    Example:
        ```python
        from paddle_comm import communication

        communication.custom_ar_clear_ipc_handles()
        ```
    """


@paddle.jit.marker.unified
def tensor_model_parallel_all_reduce(
    input_: paddle.Tensor, group_: Group | None = None
) -> paddle.Tensor:
    """Sum a tensor over a group's ranks, in place.

    Args:
        input_: This rank's partial result.
        group_: The group, if it is not the default group.

    Returns:
        `input_`, which now holds the sum.

    Raises:
        CommError: The collective failed, as for `Communicator.all_reduce`.
        RuntimeError: The op could not be registered when this module was imported.
        ValueError: The dtype is unsupported, or the tensor's elements share memory.

    Example:
        ```python
        import paddle
        from paddle_comm import communication

        paddle.distributed.init_parallel_env()  # on two ranks
        communication.use_custom_allreduce()
        x = paddle.full([2], paddle.distributed.get_rank() + 1.0)
        communication.tensor_model_parallel_all_reduce(x)
        print(x.tolist())  # [3.0, 3.0]
        ```
    """
    _check_registered("tensor_model_parallel_all_reduce", "_reg_err")
    if paddle.in_dynamic_mode():
        return _all_reduce(input_, group_)
    _all_reduce_op.overwrite(input_, group_)
    return input_


@paddle.jit.marker.unified
def tensor_model_parallel_all_reduce_custom(input_: paddle.Tensor) -> paddle.Tensor:
    """Sum a tensor over the default group's ranks, in place and on the compute stream.

    Args:
        input_: This rank's partial result.

    Returns:
        `input_`, which now holds the sum.

    Raises:
        CommError: The collective failed, as for `Communicator.all_reduce`.
        RuntimeError: The op could not be registered when this module was imported.
        ValueError: The dtype is unsupported, or the tensor's elements share memory.

    Example:
        ```python
        import paddle
        from paddle_comm import communication

        paddle.distributed.init_parallel_env()  # on two ranks
        communication.use_custom_allreduce()
        x = communication.tensor_model_parallel_all_reduce_custom(paddle.ones([2]))
        print(x.tolist())  # [2.0, 2.0]
        ```
    """
    _check_registered("tensor_model_parallel_all_reduce_custom", "_reg_err2")
    if paddle.in_dynamic_mode():
        return _all_reduce(input_, None)
    _custom_op.overwrite(input_, None)
    return input_


@paddle.jit.marker.unified
def decode_alltoall_transpose(
    input_: paddle.Tensor, out: paddle.Tensor | None = None
) -> paddle.Tensor:
    """Turn a matrix that is sharded by columns into one that is sharded by rows.

    With W ranks in the default group, each rank's `[T, h]` becomes `[T/W, W*h]`. On rank r,
    `out[t, s*h + j]` is rank s's `input_[r*T/W + t, j]`.

    Args:
        input_: This rank's columns, of shape `[T, h]`. T must be a multiple of W.
        out: A tensor for the result, which may alias `input_`. By default, a new one is made.

    Returns:
        This rank's rows, of shape `[T/W, W*h]`. This is `out` if that was given.

    Raises:
        CommError: The collective failed, as for `Communicator.all_reduce`.
        RuntimeError: The op could not be registered when this module was imported.
        ValueError: `input_` has the wrong shape, or `out` has the wrong shape or dtype.

    Example:
        ```python
        import paddle
        from paddle_comm import communication

        paddle.distributed.init_parallel_env()  # on two ranks
        communication.use_custom_allreduce()
        columns = paddle.full([2, 2], paddle.distributed.get_rank(), "int64")
        print(communication.decode_alltoall_transpose(columns).tolist())  # [[0, 0, 1, 1]]
        ```
    """
    _check_registered("decode_alltoall_transpose", "_reg_err")
    shape = _transposed_shape(list(input_.shape), None)
    if out is not None and (out.dtype != input_.dtype or not shapes_match(out.shape, shape)):
        raise ValueError(
            f"out must be {input_.dtype} of shape {shape}, not {out.dtype} of {list(out.shape)}"
        )
    if paddle.in_dynamic_mode():
        result = _run_transpose(input_, None)
    else:
        result = _transpose_op.apply(input_, None)
    if out is None:
        return result
    paddle.assign(result, out)
    return out


def _resolve_group(group: Group | None) -> Group | None:
    if group is not None:
        return group
    return model_parallel_group() if _custom is None else _custom.group


@cache
def _fallback_communicator(group: Group | None) -> Communicator:
    """Return a communicator on Paddle's process group, whose creation is not a collective."""
    return Communicator(group, shared_memory=False)


def _all_reduce(tensor: paddle.Tensor, group: Group | None) -> paddle.Tensor:
    group = _resolve_group(group)
    if _custom is not None and group is _custom.group:
        if tensor_byte_size(tensor) <= _custom.max_bytes:
            return _custom.communicator.all_reduce(tensor)
        if tensor.place.is_cpu_place():
            # A peer whose tensor is under the limit would otherwise wait until the timeout.
            description = f"Paddle's {Call('all_reduce', tensor).describe()}"
            _custom.communicator._check_same_call(description)
    return _fallback_communicator(group).all_reduce(tensor)


def _all_reduce_a_copy(tensor: paddle.Tensor, group: Group | None) -> paddle.Tensor:
    return _all_reduce(tensor.clone(), group)


def _transposed_shape(shape: list[int], group: Group | None) -> list[int]:
    size = size_of(_resolve_group(group))
    if len(shape) != 2 or (shape[0] != DYNAMIC and shape[0] % size):
        raise ValueError(
            f"decode_alltoall_transpose needs a shape [T, h] with T a multiple of the {size} "
            f"ranks, not {shape}"
        )
    rows, columns = shape
    return [
        DYNAMIC if rows == DYNAMIC else rows // size,
        DYNAMIC if columns == DYNAMIC else columns * size,
    ]


def _transpose(tensor: paddle.Tensor, group: Group | None) -> paddle.Tensor:
    _transposed_shape(list(tensor.shape), group)  # A graph's dynamic sizes are known only now.
    return _run_transpose(tensor, group)


def _run_transpose(tensor: paddle.Tensor, group: Group | None) -> paddle.Tensor:
    group = _resolve_group(group)
    if _custom is not None and group is _custom.group:
        return _custom.communicator._all_to_all_transposed(tensor)
    return _fallback_communicator(group)._all_to_all_transposed(tensor)


def _check_registered(function: str, error_name: str) -> None:
    """Raise the error that this module stored under `error_name`, if there is one."""
    if (cause := globals().get(error_name)) is not None:
        message = f"{function} is not available. Registration failed with: {cause}"
        raise RuntimeError(message) from cause


# These two names are documented. A reload must drop the values of the earlier import.
for _name in "_reg_err", "_reg_err2":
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
