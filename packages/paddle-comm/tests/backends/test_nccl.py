"""The backend for GPU tensors, on a CPU. Fakes with Paddle's signatures replace NCCL."""

import inspect

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from paddle_comm import Communicator

from ..ranks import patch
from ..tensors import own_tensor


def replace_nccl_with(shared_memory):
    """Make Paddle's stream collectives run on a communicator that uses shared memory."""
    actions = {
        "all_reduce": lambda tensor, op, **_: shared_memory.all_reduce(tensor, op),
        "broadcast": lambda tensor, src, **_: shared_memory.broadcast(tensor, src),
        "reduce_scatter": lambda tensor, tensor_or_tensor_list, op, **_: paddle.assign(
            shared_memory.reduce_scatter(tensor_or_tensor_list, op), tensor
        ),
        "all_gather": lambda tensor_or_tensor_list, tensor, **_: paddle.assign(
            shared_memory.all_gather(tensor), tensor_or_tensor_list
        ),
        "alltoall_single": lambda out_tensor, in_tensor, **_: paddle.assign(
            shared_memory.all_to_all(in_tensor), out_tensor
        ),
    }
    for name, action in actions.items():
        patch.setattr(dist.stream, name, with_signature_of(getattr(dist.stream, name), action))


def with_signature_of(real, action):
    signature = inspect.signature(real)
    return lambda *args, **kwargs: action(**signature.bind(*args, **kwargs).arguments)


def compare_with_shared_memory(dtype, name, arguments):
    shared_memory, device = Communicator(), Communicator(shared_memory=False)
    replace_nccl_with(shared_memory)
    device._gloo = device._nccl
    actual = getattr(device, name)(own_tensor((6, 3), dtype).T, *arguments)
    expected = getattr(shared_memory, name)(own_tensor((6, 3), dtype).T, *arguments)
    np.testing.assert_array_equal(actual.numpy(), expected.numpy(), strict=True)
    return device.counts[name].calls


CALLS = {
    "max": ("all_reduce", ["max"]),
    "sum": ("all_reduce", ["sum"]),
    "reduce_scatter": ("reduce_scatter", ["min", 1]),
    "all_gather": ("all_gather", [1]),
    "all_to_all": ("all_to_all", []),
    "broadcast": ("broadcast", [2]),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_the_nccl_backend_arranges_its_data_as_shared_memory_does(shared_ranks, dtype, call):
    assert shared_ranks(3, compare_with_shared_memory, dtype, *CALLS[call]) == [1] * 3
