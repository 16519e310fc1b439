"""A fault is an error on every rank, and never a hang or a wrong sum."""

import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import paddle
import paddle.distributed as dist
import pytest

from paddle_comm import CommError, Communicator
from paddle_comm._native import segment_bytes
from paddle_comm._trial.ranks import run_ranks

from .groups import on_hosts
from .launcher import launch


def error_of(call, *args):
    with pytest.raises(CommError) as caught:
        call(*args)
    return str(caught.value)


def ones(*shape, dtype="float32"):
    return paddle.ones(shape, dtype)


ODDITIES = {
    "all_reduce on float32[3, 2]": lambda c: c.all_reduce(ones(3, 2)),
    "all_reduce on int32[6, 3]": lambda c: c.all_reduce(ones(6, 3, dtype="int32")),
    "all_reduce on float32[300000]": lambda c: c.all_reduce(ones(300_000)),
    "all_reduce on float32[0]": lambda c: c.all_reduce(ones(0)),
    "all_reduce(op=max) on float32[6, 3]": lambda c: c.all_reduce(ones(6, 3), "max"),
    "all_gather(axis=1) on float32[6, 3]": lambda c: c.all_gather(ones(6, 3), 1),
    "reduce_scatter on float32[6, 3]": lambda c: c.reduce_scatter(ones(6, 3)),
    "all_to_all on float32[6, 3]": lambda c: c.all_to_all(ones(6, 3)),
    "broadcast(src=0) on float32[6, 3]": lambda c: c.broadcast(ones(6, 3)),
    "all_reduce_rms_norm on float32[6, 3]": lambda c: c.all_reduce_rms_norm(
        ones(6, 3), ones(6, 3), ones(3)
    ),
    "barrier": lambda c: c.barrier(),
    "all_reduce with bad input (all_reduce takes Paddle tensors, not NoneType)": lambda c: (
        c.all_reduce(None)
    ),
}


def disagree(layout):
    errors = []
    for oddity in ODDITIES.values():
        communicator, tensor = on_hosts(layout), ones(6, 3)
        if communicator.rank == 2:
            errors.append(error_of(oddity, communicator))
        else:
            errors.append(error_of(communicator.all_reduce, tensor))
        assert tensor.sum() == 18
        assert error_of(communicator.barrier) == errors[-1]
    return errors


@pytest.mark.parametrize("layout", ["aaa", "aab", "aba", "abc"])
def test_ranks_that_disagree_all_hear_how(layout):
    first = "the ranks disagree: rank 0 called all_reduce on float32[6, 3], and rank 2 called "
    assert run_ranks(3, disagree, layout) == [[first + call for call in ODDITIES]] * 3


def signal_soon(number):
    threading.Timer(0.2, os.kill, [os.getpid(), number]).start()


def lose_a_rank(layout):
    communicator = on_hosts(layout, timeout=1000)
    if communicator.rank == 2:
        _KEPT.append(communicator)
        return signal_soon(signal.SIGKILL)
    error = error_of(communicator.all_reduce, paddle.ones([4]))
    assert error_of(communicator.barrier)[:20] == error[:20]
    return error


_KEPT = []


def test_a_dead_rank_is_named_whatever_the_timeout():
    assert all(error.startswith("rank 2 died") for error in run_ranks(3, lose_a_rank, "aaa")[:2])


def lose_a_waiting_rank():
    communicator = Communicator(timeout=20)
    if communicator.rank == 0:
        return error_of(communicator.barrier)
    _KEPT.append(communicator)  # rank 1 never joins
    if communicator.rank == 2:
        threading.Thread(target=communicator.barrier).start()
        while not is_busy(communicator):
            time.sleep(0.01)
        signal_soon(signal.SIGKILL)
    return None


def test_a_rank_that_dies_waiting_for_a_slow_one_is_named():
    assert run_ranks(3, lose_a_waiting_rank)[0] == "rank 2 died while waiting for rank 1"


def run_out_of_memory():
    communicator = Communicator(timeout=20)
    if communicator.rank == 1:
        with pytest.raises(MemoryError):
            communicator.all_gather(ones(1).as_strided([1 << 55], [0]))
    return error_of(communicator.all_gather, ones(1))


def test_a_rank_with_no_memory_for_a_result_stops_every_rank():
    assert run_ranks(2, run_out_of_memory) == ["rank 1 ran out of memory in a collective"] * 2


LEAVE_A_DAEMON = """
import threading, time, paddle, paddle_comm

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)

paddle.distributed.init_parallel_env()
communicators = paddle_comm.Communicator(), paddle_comm.Communicator()
threading.Thread(target=communicators[paddle.distributed.get_rank()].barrier, daemon=True).start()
time.sleep(0.1)
time.at_exit = SlowExit()
"""


def test_a_waiting_daemon_thread_lets_the_program_exit(tmp_path):
    (tmp_path / "program.py").write_text(LEAVE_A_DAEMON)
    status, outputs = launch(tmp_path, 2, "program.py")
    assert status == 0, outputs


def test_a_dead_rank_on_another_host_is_an_error():
    assert all("failed on ranks [0, 1, 2]" in it for it in run_ranks(3, lose_a_rank, "aab")[:2])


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


def bad_input(layout):
    group = dist.new_group([0])
    if dist.get_rank() == 1:
        assert "rank 1 is not in the group" in error_of(Communicator, group)
    c, x, trained = on_hosts(layout), ones(2, 3), ones(2, 3)
    trained.stop_gradient = False
    with paddle.LazyGuard():
        lazy = paddle.nn.Linear(2, 2).weight
    refusals = [
        (c.all_reduce, [ones(2, dtype="bool")], r"cannot all_reduce on bool\[2\]: cast it"),
        (c.all_reduce, [ones(2, dtype="int32"), "avg"], "an average needs floats"),
        (c.all_reduce, [x, dist.ReduceOp.PROD], "op must be one of sum, avg, max, min, not 3"),
        (c.all_reduce, [[1.0]], "not list"),
        (c.all_reduce, [x.numpy()], "not ndarray"),
        (c.all_reduce, [x.to_sparse_coo(2)], "not sparse"),
        (c.all_reduce, [lazy], "no memory yet"),
        (c.all_to_all, [ones(3)], "multiple of the 2 ranks"),
        (c.reduce_scatter, [x, "sum", 1], "dimension 1 must be a multiple of the 2 ranks"),
        (c.reduce_scatter, [ones()], "no axis 0"),
        (c.all_gather, [x, "last"], "cannot be interpreted as an integer"),
        (c.broadcast, [x, 2], "from 0 to 1, not 2"),
        (c.all_reduce_rms_norm, [x, ones(3), ones(3)], r"residual must be float32\[2, 3\]"),
        (c.all_reduce_rms_norm, [x, x + 1, ones(3, dtype="float64")], "weight must be float32"),
        (c.all_reduce_rms_norm, [x, x, ones(3)], "memory of its own"),
        (c.all_reduce_rms_norm, [x[:, 1:], x[:, :2], ones(2)], "memory of its own"),
        (c.all_reduce_rms_norm, [x + 1, x, x[1]], "memory of its own"),
        (c.all_reduce_rms_norm, [x + 1, x.as_strided([2, 3], [0, 1]), ones(3)], "share memory"),
        (c.all_reduce, [x.as_strided([2, 3], [0, 1])], "share memory"),
        (c.broadcast, [ones(4).unfold(0, 2, 1)], "share memory"),
        (c.all_reduce_rms_norm, [x, x + 1, ones(3), -1], "epsilon must be"),
        (c.all_reduce_rms_norm, [trained, x, ones(3)], "it has no gradient"),
    ]
    for call, arguments, message in refusals:
        with pytest.raises((TypeError, ValueError), match=message):
            call(*arguments)
    return c.all_reduce(x).sum().item()


@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_bad_input_on_every_rank_leaves_the_communicator_usable(layout):
    assert run_ranks(2, bad_input, layout) == [12, 12]


def bad_setting():
    if dist.get_rank() == 1:
        os.environ["PADDLE_COMM_ISA"] = "neon"
    with pytest.raises(ValueError, match="on rank 1, PADDLE_COMM_ISA is 'neon'"):
        Communicator()
    return True


def test_one_ranks_bad_setting_stops_every_rank():
    assert all(run_ranks(2, bad_setting))


def share_with_a_thread_and_a_child():
    communicator = Communicator()
    if communicator.rank == 0:
        waiter = threading.Thread(target=communicator.barrier)
        waiter.start()
        while waiter.is_alive() and not is_busy(communicator):
            time.sleep(0.01)
        assert "Give each thread its own" in error_of(communicator.all_reduce, ones(1))
        dist.barrier()
        waiter.join()
    else:
        dist.barrier()
        communicator.barrier()
    if (child := os.fork()) == 0:
        try:
            assert "forked" in error_of(communicator.barrier)
            communicator.close()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1], communicator.all_reduce(ones()).item()


def is_busy(communicator):
    try:
        communicator._local_shm.check()
    except CommError:
        return True
    return False


def test_a_second_thread_and_a_forked_child_are_refused_harmlessly():
    assert run_ranks(2, share_with_a_thread_and_a_child) == [[0, 2]] * 2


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


def holders_of(name):
    count = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            count += name in (process / "maps").read_text()
    return count


def stay_open():
    _KEPT.append(Communicator())
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    (name,) = {str(link.readlink()) for link in links if "paddle-comm-" in str(link.readlink())}
    return name, holders_of(name)


def test_nothing_is_left_when_every_rank_is_killed():
    name, holders = run_ranks(2, stay_open)[0]  # which ends with SIGKILL
    assert name.startswith("/memfd:")
    assert (holders, holders_of(name)) == (2, 0)


def test_no_number_of_ranks_takes_over_4_mib_each():
    assert all(segment_bytes(size) <= size * (4 << 20) for size in range(1, 4097))


def test_a_launched_rank_must_join_its_peers_first(monkeypatch):
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    assert "init_parallel_env" in error_of(Communicator)
