"""On shared memory, a fault is an error on every rank, and never a hang or a wrong sum."""

import os
import signal
import threading
from pathlib import Path

import paddle
import paddle.distributed as dist
import pytest

from paddle_comm import CommError, Communicator
from paddle_comm._trial.ranks import run_ranks


def error_of(call, *args):
    with pytest.raises(CommError) as caught:
        call(*args)
    return str(caught.value)


def disagree():
    oddities = [
        lambda c: c.all_reduce(paddle.ones([3, 2])),
        lambda c: c.all_reduce(paddle.ones([2, 3], "int32")),
        lambda c: c.all_reduce(paddle.ones([2, 3], "bool")),
        lambda c: c.all_reduce(paddle.ones([300_000])),
        lambda c: c.all_reduce(paddle.ones([0])),
        lambda c: c.all_to_all(paddle.ones([2, 3])),
        lambda c: c.barrier(),
    ]
    errors = []
    for oddity in oddities:
        communicator, tensor = Communicator(), paddle.ones([2, 3])
        if communicator.rank == 2:
            errors.append(error_of(oddity, communicator))
        else:
            errors.append(error_of(communicator.all_reduce, tensor))
        assert tensor.sum() == 6
        assert error_of(communicator.barrier) == errors[-1]
    return errors


def test_ranks_that_disagree_all_hear_how():
    calls = ["float32[3, 2]", "int32[2, 3]", "bool[2, 3]", "float32[300000]", "float32[0]"]
    calls = [f"all_reduce on {call}" for call in calls] + ["all_to_all on float32[2, 3]", "barrier"]
    first = "the ranks disagree: rank 0 called all_reduce on float32[2, 3], and rank 2 called "
    assert run_ranks(3, disagree) == [[first + call for call in calls]] * 3


def signal_soon(number):
    threading.Timer(0.2, os.kill, [os.getpid(), number]).start()


def lose_a_rank():
    communicator = Communicator(timeout=1000)
    if communicator.rank == 2:
        _KEPT.append(communicator)
        return signal_soon(signal.SIGKILL)
    return error_of(communicator.all_reduce, paddle.ones([4]))


_KEPT = []


def test_a_dead_rank_is_named_whatever_the_timeout():
    assert all(error.startswith("rank 2 died") for error in run_ranks(3, lose_a_rank)[:2])


def stall():
    communicator = Communicator(timeout=0.2)
    if communicator.rank == 1:
        dist.barrier()
    error = error_of(communicator.all_reduce, paddle.ones([4]))
    if communicator.rank == 0:
        dist.barrier()
    return error


def test_a_stalled_rank_is_named_and_hears_of_it_later():
    message = "rank 1 did not join this collective within the timeout of 0.2 s"
    assert run_ranks(2, stall) == [message] * 2


def interrupt():
    communicator = Communicator()
    if communicator.rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal_soon(signal.SIGINT)  # from a thread, which runs only if the wait frees the GIL
        with pytest.raises(KeyboardInterrupt):
            communicator.barrier()
    dist.barrier()
    return error_of(communicator.barrier)


def test_ctrl_c_ends_a_wait():
    assert run_ranks(2, interrupt) == ["rank 0 was interrupted in a collective"] * 2


def bad_input():
    group = dist.new_group([0])
    if dist.get_rank() == 1:
        assert "rank 1 is not in the group" in error_of(Communicator, group)
    communicator = Communicator()
    with pytest.raises(ValueError, match=r"cannot all_reduce on bool\[2\]: cast it"):
        communicator.all_reduce(paddle.ones([2], "bool"))
    with pytest.raises(ValueError, match="multiple of the 2 ranks"):
        communicator.all_to_all(paddle.ones([3]))
    with pytest.raises(TypeError, match="not list"):
        communicator.all_reduce([1.0])
    return communicator.all_reduce(paddle.ones([])).item()


def test_bad_input_on_every_rank_leaves_the_communicator_usable():
    assert run_ranks(2, bad_input) == [2, 2]


def segments():
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return [link.stat() for link in links if "memfd:paddle-comm" in str(link.readlink())]


def look_at_the_memory():
    with Communicator():
        (segment,) = segments()
    assert not segments()
    return segment.st_nlink, segment.st_mode & 0o777, segment.st_size, segment.st_blocks * 512


def test_the_memory_is_nameless_private_small_and_reserved():
    links, mode, size, reserved = run_ranks(2, look_at_the_memory)[0]
    assert (links, mode) == (0, 0o600)
    assert size <= min(reserved, 2 * (4 << 20))


def test_a_launched_rank_must_join_its_peers_first(monkeypatch):
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    assert "init_parallel_env" in error_of(Communicator)
