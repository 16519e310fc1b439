"""The backend for GPU tensors, on a CPU. Shared memory takes NCCL's place."""

import inspect

import paddle
import paddle.distributed as dist
import pytest

from paddle_comm import Communicator

from ..ranks import patch
from ..test_communicator import CHECKS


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


def run_check_through_nccl(check):
    """Paddle calls the backend's group exactly as it calls NCCL's, and it sums in rank order."""
    with Communicator(shared_memory=False) as communicator:
        communicator._run_on_backend = communicator._nccl.run
        CHECKS[check](communicator, None)


@pytest.mark.parametrize("check", [name for name in CHECKS if name != "rms_norm"])
def test_the_nccl_backend_arranges_its_data_as_numpy_does(backend_ranks, check):
    backend_ranks("aaa", run_check_through_nccl, check)
