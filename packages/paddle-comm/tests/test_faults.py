"""A fault is an error on every rank, and never a hang or a wrong sum.

The ranks wait for events, and never for a length of time, so a busy machine changes no outcome.
"""

import os
import re
import signal
import subprocess
import sys
import threading
import time

import paddle
import paddle.distributed as dist
import pytest

from paddle_comm import CommError, Communicator

from .groups import on_hosts
from .ranks import die_after_reply, free_port
from .tensors import ones

# A communicator that is garbage collected would count as closed.
KEPT_OPEN = []


def error_of(call, *args):
    with pytest.raises(CommError) as caught:
        call(*args)
    return str(caught.value)


def wait_until_in_a_collective(communicator):
    """Return once another thread has posted its call, and released the GIL to wait for peers."""
    while True:
        try:
            communicator._local_shm.check()
        except CommError:
            return
        time.sleep(0.005)


# Each call differs from an all-reduce of float32[6, 3]. Its key is its description in the error.
MISMATCHED_CALLS = {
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
    "reduce(op=prod)(dst=1) on float32[6, 3]": lambda c: c.reduce(ones(6, 3), 1, "prod"),
    "gather(dst=2)(axis=1) on float32[6, 3]": lambda c: c.gather(ones(6, 3), 2, 1),
    "scatter(src=0) on float32[2, 3]": lambda c: c.scatter(ones(6, 3)),
    "all_to_all on float32[*, 3]": lambda c: c.all_to_all(ones(6, 3), [1, 2, 3]),
    "empty on float32[6, 3]": lambda c: c.empty([6, 3]),
    "barrier": lambda c: c.barrier(),
    "all_reduce with bad input (all_reduce takes Paddle tensors, not NoneType)": lambda c: (
        c.all_reduce(None)
    ),
}


def disagree(layout, call):
    communicator, tensor = on_hosts(layout), ones(6, 3)
    if communicator.rank == 2:
        error = error_of(MISMATCHED_CALLS[call], communicator)
    else:
        error = error_of(communicator.all_reduce, tensor)
    assert tensor.sum() == 18
    assert error_of(communicator.barrier) == error
    return error


@pytest.mark.parametrize("call", MISMATCHED_CALLS)
@pytest.mark.parametrize("layout", ["aaa", "aab", "aba", "abc"])
def test_every_rank_learns_how_the_ranks_disagree(shared_ranks, layout, call):
    first = "the ranks disagree: rank 0 called all_reduce on float32[6, 3], and rank 2 called "
    assert shared_ranks(3, disagree, layout, call) == [first + call] * 3


def disagree_on_splits(layout):
    communicator, out = on_hosts(layout), ones(2, 3)
    sent = [[1, 1], [2, 0]][communicator.rank]
    error = error_of(lambda: communicator.all_to_all(2 * ones(2, 3), sent, [1, 1], out=out))
    assert out.sum() == 6
    return error


@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_splits_that_do_not_match_change_no_tensor(shared_ranks, layout):
    for error in shared_ranks(2, disagree_on_splits, layout):
        assert re.fullmatch(
            "the ranks disagree: rank 1 sent [06] float32 elements, and rank . expected 3 float32 "
            "elements",
            error,
        )


def receive_another_shape(layout):
    communicator = on_hosts(layout)
    if communicator.rank == 1:
        return error_of(communicator.recv, ones(3, 2), 0)
    communicator.send(ones(2, 3), 1)
    return error_of(communicator.barrier)


@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_a_message_of_another_shape_is_named_on_both_ranks(new_ranks, layout):
    message = "the ranks disagree: rank 0 sent float32[2, 3], and rank 1 expected float32[3, 2]"
    assert new_ranks(2, receive_another_shape, layout) == [message] * 2


def lose_a_rank(layout):
    communicator = on_hosts(layout, timeout=1000)
    if communicator.rank == 2:
        KEPT_OPEN.append(communicator)
        return die_after_reply()
    error = error_of(communicator.all_reduce, ones(4))
    assert error_of(communicator.barrier)[:20] == error[:20]
    return error


def test_a_dead_rank_is_named_whatever_the_timeout(new_ranks):
    assert all(error.startswith("rank 2 died") for error in new_ranks(3, lose_a_rank, "aaa")[:2])


def test_a_dead_rank_on_another_host_is_named(new_ranks):
    errors = new_ranks(3, lose_a_rank, "aab")[:2]
    assert all(error.startswith("rank 2 died") for error in errors)


def lose_a_waiting_rank():
    communicator = Communicator()
    if communicator.rank == 0:
        return error_of(communicator.barrier)
    KEPT_OPEN.append(communicator)  # Rank 1 never joins the barrier.
    if communicator.rank == 2:
        threading.Thread(target=communicator.barrier).start()
        wait_until_in_a_collective(communicator)
        die_after_reply()
    return None


def test_a_rank_that_dies_waiting_for_a_slow_one_is_named(new_ranks):
    assert new_ranks(3, lose_a_waiting_rank)[0] == "rank 2 died while waiting for rank 1"


def run_out_of_memory():
    communicator = Communicator()
    if communicator.rank == 1:
        with pytest.raises(MemoryError):
            communicator.all_gather(ones(1).as_strided([1 << 55], [0]))
    return error_of(communicator.all_gather, ones(1))


def test_a_rank_with_no_memory_for_a_result_stops_every_rank(new_ranks):
    assert new_ranks(2, run_out_of_memory) == ["rank 1 ran out of memory in a collective"] * 2


# Each rank's interpreter exits while a daemon thread waits in a barrier that no peer will join.
# `SlowExit` prolongs the exit, so that the thread wakes during it and tries to take the GIL.
LEAVE_A_DAEMON = """
import os, sys, threading, time
import paddle.distributed as dist
from paddle_comm import CommError, Communicator
from paddle_comm._trial.ranks import _join

class SlowExit:
    def __del__(self, sleep=time.sleep, write=os.write, is_finalizing=sys.is_finalizing):
        sleep(0.3)
        write(1, b"slow exit\\n" if is_finalizing() else b"")

def leave_a_daemon(rank):
    _join(2, int(sys.argv[1]), rank)
    time.kept_open = communicators = Communicator(), Communicator()
    threading.Thread(target=communicators[rank].barrier, daemon=True).start()
    try:
        while True:
            communicators[rank]._local_shm.check()
            time.sleep(0.005)
    except CommError:
        dist.barrier()
    time.at_exit = SlowExit()

for rank in range(2):
    if os.fork() == 0:
        leave_a_daemon(rank)
        sys.exit()
print([os.wait()[1] for _ in range(2)], flush=True)
os._exit(0)
"""


@pytest.mark.slow
def test_a_waiting_daemon_thread_lets_the_program_exit():
    command = [sys.executable, "-c", LEAVE_A_DAEMON, str(free_port())]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout.splitlines()[-3:] == ["slow exit", "slow exit", "[0, 0]"], done.stderr


def stall():
    """Rank 1 joins only after rank 0 has timed out."""
    communicator = Communicator(timeout=0.2)
    if communicator.rank == 1:
        dist.barrier()
    error = error_of(communicator.all_reduce, ones(4))
    if communicator.rank == 0:
        dist.barrier()
    return error


def test_a_stalled_rank_is_named_and_gets_the_same_error_later(shared_ranks):
    message = "rank 1 did not join this collective within the timeout of 0.2 s"
    assert shared_ranks(2, stall) == [message] * 2


def be_suspended(layout):
    """Rank 1 stops rank 0 for longer than the timeout, while rank 0 waits for it."""
    communicator = on_hosts(layout, timeout=2)
    pid = communicator.broadcast(paddle.to_tensor([os.getpid()])).item()
    if communicator.rank == 1:
        time.sleep(0.2)
        os.kill(pid, signal.SIGSTOP)
        time.sleep(2.2)
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.2)
    return communicator.all_reduce(ones()).item()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_time_spent_suspended_is_not_a_stall(shared_ranks, layout):
    assert shared_ranks(2, be_suspended, layout) == [2, 2]


def interrupt():
    communicator = Communicator()

    def press_ctrl_c():  # This thread can proceed only if the wait releases the GIL.
        wait_until_in_a_collective(communicator)
        os.kill(os.getpid(), signal.SIGINT)

    if communicator.rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=press_ctrl_c).start()
        with pytest.raises(KeyboardInterrupt):
            communicator.barrier()
    dist.barrier()
    return error_of(communicator.barrier)


def test_ctrl_c_ends_a_wait(new_ranks):
    assert new_ranks(2, interrupt) == ["rank 0 was interrupted in a collective"] * 2


def share_with_a_thread():
    communicator = Communicator()
    if communicator.rank == 0:
        waiter = threading.Thread(target=communicator.barrier)
        waiter.start()
        wait_until_in_a_collective(communicator)
        assert "Give each thread its own" in error_of(communicator.all_reduce, ones(1))
        dist.barrier()
        waiter.join()
    else:
        dist.barrier()
        communicator.barrier()
    return communicator.all_reduce(ones()).item()


def test_a_second_thread_is_rejected_harmlessly(shared_ranks):
    assert shared_ranks(2, share_with_a_thread) == [2, 2]


def call_in_another_order(layout, shared_memory):
    """Two threads have a communicator each, and the ranks start them in opposite orders."""
    communicators = [on_hosts(layout, shared_memory=shared_memory) for _ in range(2)]
    results = [None, None]

    def work(which):
        try:
            results[which] = communicators[which].all_reduce(ones() * 10**which).item()
        except CommError as error:
            results[which] = str(error)

    threads = [threading.Thread(target=work, args=[which]) for which in (0, 1)]
    first, second = threads[:: 1 if dist.get_rank() == 0 else -1]
    first.start()
    first.join(0.2 if shared_memory else None)
    second.start()
    for thread in threads:
        thread.join()
    return results


@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_threads_with_a_communicator_each_get_their_own_sums(shared_ranks, layout):
    assert shared_ranks(2, call_in_another_order, layout, True) == [[2, 20]] * 2


def test_communicators_that_share_paddles_group_never_mix_their_calls(new_ranks):
    for errors in new_ranks(2, call_in_another_order, "aa", False):
        assert all("called its communicator" in error for error in errors)


def create_a_spare_on_one_rank():
    if dist.get_rank() == 0:
        Communicator(shared_memory=False)
    return Communicator(shared_memory=False).all_reduce(ones()).item()


def test_creating_a_communicator_on_paddles_group_is_not_a_collective(new_ranks):
    assert new_ranks(2, create_a_spare_on_one_rank) == [2, 2]


def share_with_a_child():
    communicator = Communicator()
    if (child := os.fork()) == 0:
        try:
            assert "forked" in error_of(communicator.barrier)
            communicator.close()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1], communicator.all_reduce(ones()).item()


def test_a_forked_child_is_rejected_harmlessly(new_ranks):
    assert new_ranks(2, share_with_a_child) == [[0, 2]] * 2
