"""Creating a communicator: the shared memory, the fallback without it, and bad settings."""

import os
import resource
import warnings
from contextlib import suppress
from pathlib import Path

import paddle
import paddle.distributed as dist
import pytest

from paddle_comm import CommError, Communicator
from paddle_comm._backends import rendezvous
from paddle_comm._native import segment_bytes

from ..test_communicator import check_reduce_scatter

KEPT_OPEN = []


def lose_shared_memory(obstacle):
    if obstacle == "limit" and dist.get_rank() == 0:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, resource.RLIM_INFINITY))
    if obstacle == "container" and dist.get_rank() == 1:
        real = rendezvous._host_identity()
        rendezvous._host_identity = lambda: {**real, "account": "another"}
    with warnings.catch_warnings(record=True, action="always") as caught:
        communicator = Communicator()
        check_reduce_scatter(communicator, None)
        assert communicator.all_reduce(paddle.ones([], "float16")).item() == 2
    return communicator.path, [str(warning.message) for warning in caught]


FALLBACK_REASONS = {
    "limit": "rank 0 cannot reserve shared memory: File too large",
    "container": "ranks 0 and 1 share a machine, but not a user and a PID namespace",
}


@pytest.mark.parametrize("obstacle", FALLBACK_REASONS)
def test_without_shared_memory_it_warns_once_and_stays_right(new_ranks, obstacle):
    reason = FALLBACK_REASONS[obstacle]
    warning = f"paddle-comm falls back to Paddle's slower process group: {reason}."
    assert new_ranks(2, lose_shared_memory, obstacle) == [["Paddle's process group", [warning]]] * 2


def use_a_bad_setting():
    if dist.get_rank() == 1:
        os.environ["PADDLE_COMM_ISA"] = "neon"
    with pytest.raises(ValueError, match="on rank 1, PADDLE_COMM_ISA is 'neon'"):
        Communicator()
    return True


def test_one_ranks_bad_setting_stops_every_rank(shared_ranks):
    assert all(shared_ranks(2, use_a_bad_setting))


def join_the_group_of_rank_0():
    try:
        return Communicator(dist.new_group([0])).size
    except CommError as error:
        return str(error)


def test_a_rank_must_be_in_the_group(shared_ranks):
    results = shared_ranks(2, join_the_group_of_rank_0)
    assert results == [1, "rank 1 is not in the group of ranks [0]"]


def test_a_launched_rank_must_join_its_peers_first(monkeypatch):
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    with pytest.raises(CommError, match="init_parallel_env"):
        Communicator()


def open_segments():
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return [link for link in links if "memfd:paddle-comm" in str(link.readlink())]


def inspect_the_memory():
    with Communicator():
        (segment,) = [link.stat() for link in open_segments()]
    assert not open_segments()
    return segment.st_nlink, segment.st_mode & 0o777, segment.st_size, segment.st_blocks * 512


def test_the_memory_is_nameless_private_small_and_reserved(new_ranks):
    links, mode, size, reserved = new_ranks(2, inspect_the_memory)[0]
    assert (links, mode) == (0, 0o600)
    assert size <= min(reserved, 2 * (16 << 20))


def count_processes_that_map(name):
    count = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if name in (process / "maps").read_text():
                count += 1
    return count


def stay_open():
    KEPT_OPEN.append(Communicator())
    if dist.get_rank() != 0:
        return None
    (name,) = {str(link.readlink()) for link in open_segments()}
    return name, count_processes_that_map(name)


def test_nothing_is_left_when_every_rank_is_killed(new_ranks):
    name, holders = new_ranks(2, stay_open)[0]  # The ranks then get SIGKILL.
    assert name.startswith("/memfd:")
    assert (holders, count_processes_that_map(name)) == (2, 0)


def test_no_number_of_ranks_takes_over_16_mib_each():
    assert all(segment_bytes(size) <= size * (16 << 20) for size in range(1, 4097))
