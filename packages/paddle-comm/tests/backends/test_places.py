"""A process group is given only tensors on a device that it serves.

This build of Paddle has only a CPU. So a tensor counts as a GPU's unless its memory comes from one
that was made with `place=CPUPlace()`, and a stand-in for NCCL refuses the others.
"""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed.communication.group import Group

from paddle_comm import CommError, Communicator, _dispatch

from ..groups import on_hosts
from ..ranks import patch
from ..tensors import own_tensor

RANKS = 3
SCATTERED = 3 * 200_001 + 1  # so many floats are reduce-scattered, and need padding


class Nccl:
    """Paddle's gloo group, under NCCL's name and with its rule."""

    def __init__(self, gloo):
        self._gloo = gloo
        self._on_gpu = []  # which also keeps their addresses from being reused
        to_tensor = paddle.to_tensor

        def make(data, *args, place=None, **options):
            tensor = to_tensor(data, *args, place=place, **options)
            if not isinstance(place, paddle.CPUPlace):
                self._on_gpu.append(tensor)
            return tensor

        patch.setattr(paddle, "to_tensor", make)

    def forget_all(self):
        self._on_gpu.clear()

    def name(self):
        return "NCCL"

    def _check(self, sent):
        if not any(sent.data_ptr() == tensor.data_ptr() for tensor in self._on_gpu):
            raise ValueError("NCCL was given a CPU tensor")

    # Each receiving buffer is allocated at the place of the tensor that is sent.
    def all_gather_into_tensor(self, received, sent, *rest):
        self._check(sent)
        return self._gloo.all_gather_into_tensor(received, sent, *rest)

    def broadcast(self, tensor, *rest):
        self._check(tensor)
        return self._gloo.broadcast(tensor, *rest)

    def scatter_tensor(self, received, sent, *rest):
        self._check(sent)
        return self._gloo.scatter_tensor(received, sent, *rest)

    def scatter(self, *arguments):  # on a rank that only receives
        return self._gloo.scatter(*arguments)


def nccl_group():
    world = dist.get_group()
    return Group(world.rank, world.id, world.ranks, Nccl(world.process_group))


def run_on_nccl(hosts, name, count, arguments):
    shared_memory, group = Communicator(), nccl_group()
    across_hosts = on_hosts(hosts, group=group)
    ours, theirs = (own_tensor((count,), "int32") for _ in range(2))
    group.process_group.forget_all()
    across_hosts.barrier()
    actual = getattr(across_hosts, name)(ours, *arguments)
    expected = getattr(shared_memory, name)(theirs, *arguments)
    np.testing.assert_array_equal(actual.numpy(), expected.numpy(), strict=True)
    return across_hosts.counts["barrier"].calls


@pytest.mark.parametrize("hosts", ["abc", "aab"])
@pytest.mark.parametrize(
    ("name", "count", "arguments"),
    [
        ("all_reduce", 6, []),
        ("all_reduce", 6000, []),
        ("all_reduce", SCATTERED, []),
        ("reduce_scatter", 6, []),
        ("all_gather", 6, []),
        ("all_to_all", 6, []),
        ("broadcast", 6, [2]),
    ],
)
def test_barriers_and_cpu_tensors_reach_nccl_on_a_gpu(shared_ranks, hosts, name, count, arguments):
    assert shared_ranks(RANKS, run_on_nccl, hosts, name, count, arguments) == [1] * RANKS


def give_nccl_a_cpu_tensor():
    with pytest.raises(ValueError, match="CPU tensor"):
        dist.stream.broadcast(paddle.to_tensor([1], place=paddle.CPUPlace()), 0, nccl_group())


def test_the_stand_in_refuses_a_cpu_tensor(shared_ranks):
    shared_ranks(RANKS, give_nccl_a_cpu_tensor)


def give_gloo_a_gpu_tensor():
    communicator = Communicator(shared_memory=False)
    patch.setattr(_dispatch, "_is_on_cpu", lambda _: dist.get_rank() != 1)
    with pytest.raises((ValueError, CommError)) as caught:
        communicator.all_reduce(paddle.ones([2]))
    return str(caught.value)


def test_a_gpu_tensor_in_a_gloo_group_raises_on_every_rank(shared_ranks):
    for message in shared_ranks(RANKS, give_gloo_a_gpu_tensor):
        assert "the group uses gloo" in message
