"""Results and faults between hosts, for the backend and for a `Communicator` on gloo's groups."""

import itertools
import os
import signal
import subprocess
import threading
import time
from datetime import timedelta
from functools import partial

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_comm
from paddle_comm import CommError

KINDS = ["backend", "communicator"]
LARGE = 1_000_000
CHECKPOINT_SECONDS = 35  # gloo's own limit is 30.

kept_open = []

each_kind = pytest.mark.parametrize("kind", KINDS)


def connect(kind, timeout):
    """Return an in-place all-reduce of a new group or communicator of all ranks."""
    if kind == "communicator":
        kept_open.append(paddle_comm.Communicator(timeout=timeout))
        return kept_open[-1].all_reduce
    return partial(dist.all_reduce, group=dist.new_group(timeout=timedelta(seconds=timeout)))


def values(rank, count):
    return np.random.default_rng([rank, count]).standard_normal(count).astype("float32")


def reduce_each_size(kind):
    all_reduce, results = connect(kind, 120), []
    for count in 1, 1001, 50_000, LARGE + 3:
        x = paddle.to_tensor(values(dist.get_rank(), count))
        all_reduce(x)
        np.testing.assert_allclose(x, sum(values(rank, count) for rank in range(4)), atol=1e-5)
        results.append(int(x.numpy().view("uint32").sum(dtype="uint64")))
    return results


@each_kind
def test_sums_cross_the_cable_and_have_the_same_bits_on_every_rank(cluster, kind):
    results = cluster.run(kind, reduce_each_size)
    assert results[0] is not None
    assert results == [results[0]] * 4
    assert min(map(cluster.bytes_sent, "ab")) > 2 * LARGE


def reduce_small_tensors(kind, count):
    all_reduce = connect(kind, 120)
    for _ in range(count):
        all_reduce(paddle.ones([4]))
    return "done"


@each_kind
def test_a_small_all_reduce_sends_little(cluster, kind):
    assert cluster.run(kind, reduce_small_tensors, 500) == ["done"] * 4
    assert cluster.bytes_sent("a") / 500 < 8000


def move_data(kind):
    rank, count = dist.get_rank(), 40_000
    rows = np.stack([values(peer, count) for peer in range(4)])
    x, shared = paddle.to_tensor(rows[rank]), paddle.to_tensor(rows[rank])
    if kind == "communicator":
        communicator = paddle_comm.Communicator(timeout=120)
        gathered, swapped = communicator.all_gather(x, 0), communicator.all_to_all(x)
        scattered = communicator.reduce_scatter(x)
        communicator.broadcast(shared, 3)
    else:
        gathered, swapped = paddle.empty([4 * count]), paddle.empty([count])
        scattered, received = paddle.empty([count // 4]), paddle.empty([count])
        dist.stream.all_gather(gathered, x)
        dist.alltoall_single(swapped, x)
        dist.stream.reduce_scatter(scattered, x)
        dist.broadcast(shared, 3)
        sending = dist.isend(x, (rank + 1) % 4)
        dist.recv(received, (rank - 1) % 4)
        sending.wait()
        np.testing.assert_array_equal(received, rows[rank - 1])
    blocks = rows.reshape(4, 4, -1)[:, rank]
    np.testing.assert_array_equal(gathered, rows.ravel())
    np.testing.assert_array_equal(swapped, blocks.ravel())
    np.testing.assert_allclose(scattered, blocks.sum(0), atol=1e-5)
    np.testing.assert_array_equal(shared, rows[3])
    return "right"


@each_kind
def test_the_other_collectives(cluster, kind):
    assert cluster.run(kind, move_data) == ["right"] * 4


def be_late(kind, moment):
    def pause_if(now):
        if now == moment and dist.get_rank() == 3:
            time.sleep(CHECKPOINT_SECONDS)

    pause_if("set-up")
    all_reduce, x = connect(kind, 600), paddle.ones([LARGE])
    pause_if("collective")
    all_reduce(x)
    return x.unique().tolist()


def test_a_rank_that_spends_35_seconds_on_a_checkpoint_is_waited_for(cluster):
    cases = [(kind, moment) for kind in KINDS for moment in ("set-up", "collective")]
    jobs = {(kind, moment): cluster.start(kind, be_late, moment) for kind, moment in cases}
    assert {case: results() for case, results in jobs.items()} == {c: [[4]] * 4 for c in cases}


def error_of(call, *args):
    with pytest.raises(CommError) as caught:
        call(*args)
    return str(caught.value)


def stall(kind, moment):
    """Rank 3 never comes. It stays alive, and its connections stay open."""
    dist.barrier()
    is_late = dist.get_rank() == 3
    if moment == "set-up":
        return "late" if is_late else error_of(connect, kind, 1)
    all_reduce = connect(kind, 5)
    time.sleep(dist.get_rank() // 2)  # Rank 3's own host is not the first to give up.
    return "late" if is_late else error_of(all_reduce, paddle.ones([4]))


@each_kind
@pytest.mark.parametrize(("moment", "timeout"), [("set-up", 1), ("collective", 5)])
def test_the_timeout_rules_and_names_the_stalled_rank(cluster, kind, moment, timeout):
    for error in cluster.run(kind, stall, moment)[:3]:
        assert "rank 3 did not" in error
        assert f"within the timeout of {timeout} s" in error


def lose_a_rank(kind, victim, count):
    all_reduce, x = connect(kind, 1000), paddle.zeros([count])
    all_reduce(x)
    dist.barrier()
    if dist.get_rank() == victim:
        time.sleep(0.5)  # The others may or may not be waiting by now.
        os.kill(os.getpid(), signal.SIGKILL)
    return error_of(all_reduce, x)


@each_kind
@pytest.mark.parametrize(("victim", "count"), [(0, LARGE), (2, 4), (3, LARGE)])
def test_a_dead_rank_is_named_on_every_survivor(cluster, kind, victim, count):
    errors = cluster.run(kind, lose_a_rank, victim, count)
    assert errors.pop(victim) is None
    assert all(error.startswith(f"rank {victim} died") for error in errors), errors


def cut_the_cable(kind, folder):
    all_reduce, rank = connect(kind, 5), dist.get_rank()
    (folder / f"ready{rank}").touch()
    while len(list(folder.glob("ready*"))) < 4:
        time.sleep(0.01)
    if rank == 0:
        subprocess.run(["ip", "link", "set", "cable", "down"], check=True)
        (folder / "cut").touch()
    while not (folder / "cut").exists():
        time.sleep(0.01)
    return error_of(all_reduce, paddle.ones([4]))


@each_kind
def test_after_a_cut_cable_each_host_names_a_rank_of_the_other(cluster, kind, tmp_path):
    for rank, error in enumerate(cluster.run(kind, cut_the_cable, tmp_path)):
        assert error.startswith(("rank 2", "rank 3") if rank < 2 else ("rank 0", "rank 1")), error


def lose_a_rank_in_mid_transfer(kind, number):
    all_reduce, x = connect(kind, 1000 if number == signal.SIGKILL else 5), paddle.zeros([LARGE])
    dist.barrier()
    if dist.get_rank() == 3:
        threading.Timer(0.3, os.kill, [os.getpid(), number]).start()
    return error_of(lambda: [all_reduce(x) for _ in itertools.count()])


@each_kind
def test_a_rank_that_dies_in_mid_transfer_is_named(cluster, kind):
    *errors, victims = cluster.run(kind, lose_a_rank_in_mid_transfer, signal.SIGKILL)
    assert victims is None
    assert all(error.startswith("rank 3 died") for error in errors), errors


@each_kind
def test_a_rank_that_freezes_in_mid_transfer_is_named(cluster, kind):
    errors = cluster.start(kind, lose_a_rank_in_mid_transfer, signal.SIGSTOP)(ranks=3)
    assert all("rank 3" in error and "timeout of 5 s" in error for error in errors), errors
