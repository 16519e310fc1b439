"""`enable` takes full effect or says why not, and the groups that it makes can be destroyed."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import collective, new_group
from paddle.distributed.fleet.utils.hybrid_parallel_util import broadcast_input_data

import paddle_comm
from paddle_comm import CommError, Communicator
from paddle_comm._backends import bridge
from paddle_comm._takeover import groups

from .test_fleet import init_fleet

pytestmark = pytest.mark.slow


def total(group=None):
    dist.all_reduce(x := paddle.to_tensor([dist.get_rank() + 1.0]), group=group)
    return x.item()


def assert_unchanged():
    assert not groups.is_installed()
    with pytest.raises(ValueError, match="No available device"):
        paddle.ones([1]).cuda()


def enable_late(is_destroyed):
    if is_destroyed:  # after which Paddle would hand out the same gloo group again
        dist.destroy_process_group()
    with pytest.raises(RuntimeError, match=r"too late.*before init_parallel_env"):
        paddle_comm.enable()
    assert_unchanged()


@pytest.mark.parametrize("is_destroyed", [False, True])
def test_a_late_call_is_refused(new_ranks, is_destroyed):
    new_ranks(2, enable_late, is_destroyed)


def enable_on_another_paddle():
    paddle.version.commit = "0123456789"
    bridge.why_unavailable.cache_clear()
    with pytest.raises(RuntimeError, match=r"commit 012345678\).*pip install"):
        paddle_comm.enable()
    assert_unchanged()
    Communicator().all_reduce(x := paddle.ones([1]))
    return x.item()


def test_another_paddle_is_refused_and_the_communicator_works(new_ranks):
    assert new_ranks(2, enable_on_another_paddle) == [2, 2]


def enable_beside_a_device(backend):
    os.environ["PADDLE_DISTRI_BACKEND"] = backend
    paddle.is_compiled_with_cuda = lambda: backend != "xccl"
    create = collective._new_process_group_impl
    paddle_comm.enable()
    assert collective._new_process_group_impl is create
    assert os.environ["PADDLE_DISTRI_BACKEND"] == backend
    assert_unchanged()


@pytest.mark.parametrize("backend", ["auto", "nccl", "xccl"])
def test_a_devices_groups_are_left_alone(new_ranks, backend):
    new_ranks(1, enable_beside_a_device, backend)


@pytest.mark.parametrize("timeout", [0, -1, float("nan")])
def test_the_timeout_must_be_positive(timeout):
    with pytest.raises(ValueError, match="positive number of seconds"):
        paddle_comm.enable(timeout)


def use_names_imported_earlier():
    """A rank imports this module only after `enable`, so its parent's modules supply the names."""
    from paddle.distributed.fleet.meta_parallel import tensor_parallel

    assert tensor_parallel.broadcast_input_data is broadcast_input_data
    paddle_comm.enable()  # A second call is harmless.
    broadcast_input_data(init_fleet({"mp": 2}), x := paddle.to_tensor([dist.get_rank() + 5]))
    return x.item(), total(new_group(backend="nccl")), paddle.get_device()


def test_names_imported_earlier_take_part_and_the_device_is_still_the_cpu(backend_ranks):
    assert backend_ranks("aa", use_names_imported_earlier) == [[5, 3, "cpu"]] * 2


def create_with_a_timeout():
    if dist.get_rank() == 0:
        with pytest.raises(CommError, match=r"rank 1 did not join.*timeout of 0\.1 s"):
            dist.new_group(timeout=timedelta(seconds=0.1))
    return total()


def test_new_group_honours_its_own_timeout(new_backend_ranks):
    assert new_backend_ranks("aa", create_with_a_timeout) == [3, 3]


def shared_mappings():
    return Path("/proc/self/maps").read_text().count("memfd:")


def destroy_and_restart():
    before, group = shared_mappings(), dist.new_group()
    if dist.get_rank() == 0:
        dist.send(paddle.ones([400_000]), 1, group)  # which is delivered before the group closes
    else:
        dist.recv(message := paddle.zeros([400_000]), 0, group)
        assert message.min() == 1
    dist.destroy_process_group(group)
    with pytest.raises(CommError, match="closed"):
        total(group)
    assert shared_mappings() == before
    assert total() == 3

    dist.destroy_process_group()
    assert not dist.is_initialized()
    dist.init_parallel_env()
    return total()


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_destroying_a_group_frees_it_and_the_world_can_restart(new_backend_ranks, hosts):
    assert new_backend_ranks(hosts, destroy_and_restart) == [3, 3]


def pause_a_group():
    group = dist.new_group()
    dist.shutdown_process_group(group)
    dist.restart_process_group(group)
    return total(group)


def test_a_group_works_after_a_shutdown_and_a_restart(backend_ranks):
    assert backend_ranks("aa", pause_a_group) == [3, 3]


SPAWNING_PROGRAM = """
import paddle
import paddle.distributed as dist

def run():
    dist.init_parallel_env()
    dist.alltoall(parts := [], [paddle.to_tensor([dist.get_rank()])] * 2)  # which gloo lacks
    assert [part.item() for part in parts] == [0, 1]

if __name__ == "__main__":
    import paddle_comm

    paddle_comm.enable()
    dist.spawn(run, nprocs=2)
"""


def test_spawned_ranks_inherit_the_backend(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNING_PROGRAM)
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, check=True)
