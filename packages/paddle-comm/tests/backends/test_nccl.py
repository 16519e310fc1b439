"""The path for GPU tensors, on CPU. Stand-ins with Paddle's signatures play NCCL's part."""

import inspect

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_comm import Communicator
from paddle_comm._trial.ranks import run_ranks

from ..tensors import values


def stand_in_for_nccl(memory):
    actions = {
        "all_reduce": lambda tensor, op, **_: memory.all_reduce(tensor, op),
        "broadcast": lambda tensor, src, **_: memory.broadcast(tensor, src),
        "reduce_scatter": lambda tensor, tensor_or_tensor_list, op, **_: paddle.assign(
            memory.reduce_scatter(tensor_or_tensor_list, op), tensor
        ),
        "all_gather": lambda tensor_or_tensor_list, tensor, **_: paddle.assign(
            memory.all_gather(tensor), tensor_or_tensor_list
        ),
        "alltoall_single": lambda out_tensor, in_tensor, **_: paddle.assign(
            memory.all_to_all(in_tensor), out_tensor
        ),
    }
    for name, action in actions.items():
        bind = inspect.signature(getattr(dist.stream, name)).bind
        setattr(
            dist.stream, name, lambda *a, _b=bind, _do=action, **k: _do(**_b(*a, **k).arguments)
        )


def compare_with_shared_memory():
    memory, device = Communicator(), Communicator(shared_memory=False)
    stand_in_for_nccl(memory)
    device._gloo = device._nccl
    calls = [
        ("all_reduce", "max"),
        ("all_reduce", "sum"),
        ("reduce_scatter", "min", 1),
        ("all_gather", 1),
        ("all_to_all",),
        ("broadcast", 2),
    ]
    for dtype in "float32", "int16":
        for name, *arguments in calls:
            got, expected = (
                getattr(it, name)(paddle.to_tensor(values(it.rank, [6, 3], dtype)).T, *arguments)
                for it in (device, memory)
            )
            np.testing.assert_array_equal(got.numpy(), expected.numpy(), name, strict=True)
    return device.counts["all_reduce"].calls


def test_the_device_path_arranges_its_data_as_shared_memory_does():
    assert run_ranks(3, compare_with_shared_memory) == [4] * 3
