"""Collectives on Paddle's own process group, with its gaps on CPU filled."""

from collections.abc import Iterator
from contextlib import contextmanager

import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from paddle_comm._errors import CommError
from paddle_comm._private import note_write

# gloo adds float16 as if it were integers, and lacks several other types.
_GLOO_ADDS_IN = {
    **dict.fromkeys([paddle.float16, paddle.bfloat16, paddle.float32], paddle.float32),
    **dict.fromkeys([paddle.int8, paddle.uint8, paddle.int16, paddle.int32], paddle.int32),
    paddle.float64: paddle.float64,
    paddle.int64: paddle.int64,
}


def all_reduce(tensor: paddle.Tensor, group: Group) -> None:
    on_cpu = tensor.place.is_cpu_place()
    dtype = _GLOO_ADDS_IN.get(tensor.dtype) if on_cpu else tensor.dtype
    if dtype is None:
        raise ValueError(
            f"cannot all_reduce on {tensor.dtype}: cast it to an integer, or to a float of 16 bits "
            "or more"
        )
    if 0 in tensor.shape:
        return
    is_ready = dtype == tensor.dtype and tensor.ndim > 0 and tensor.is_contiguous()
    with _failures("all_reduce", group), paddle.no_grad():
        total = tensor if is_ready else _flat_copy(tensor).astype(dtype)
        if on_cpu:
            dist.all_reduce(total, group=group)
        else:
            dist.stream.all_reduce(total, group=group, use_calc_stream=True)
        if not is_ready:
            paddle.assign(total.astype(tensor.dtype).reshape(tensor.shape), tensor)
    note_write(tensor)


def all_to_all(tensor: paddle.Tensor, group: Group) -> paddle.Tensor:
    if tensor.ndim == 0 or tensor.shape[0] % group.nranks:
        raise ValueError(
            f"cannot all_to_all on shape {list(tensor.shape)}: its first dimension must be a "
            f"multiple of the {group.nranks} ranks"
        )
    if 0 in tensor.shape:
        return paddle.empty_like(tensor)
    with _failures("all_to_all", group), paddle.no_grad():
        flat = _flat_copy(tensor)
        if tensor.place.is_cpu_place():  # gloo has no all-to-all
            everything = all_gather(flat.view(paddle.uint8), group)
            mine = [data.reshape([group.nranks, -1])[group.rank] for data in everything]
            return paddle.concat(mine).view(tensor.dtype).reshape(tensor.shape)
        output = paddle.empty_like(flat)
        dist.stream.alltoall_single(output, flat, group=group, use_calc_stream=True)
        return output.reshape(tensor.shape)


def all_gather(tensor: paddle.Tensor, group: Group) -> list[paddle.Tensor]:
    gathered: list[paddle.Tensor] = []
    with _failures("all_gather", group):
        dist.all_gather(gathered, tensor, group=group)
    return gathered


def barrier(group: Group) -> None:
    with _failures("barrier", group):
        dist.barrier(group)


def _flat_copy(tensor: paddle.Tensor) -> paddle.Tensor:
    return tensor.clone().reshape([-1])  # not `contiguous`, which would cut a view from its base


@contextmanager
def _failures(collective: str, group: Group) -> Iterator[None]:
    try:
        yield
    except CommError:
        raise
    except (RuntimeError, OSError) as error:
        raise CommError(f"Paddle's {collective} failed on ranks {group.ranks}: {error}") from error
