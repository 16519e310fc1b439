"""Finds which ranks of a group share a host, and brings each host's ranks into shared memory."""

import json
import os
import secrets
import socket
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from paddle_comm._backends.base import gather_rows, wrap_paddle_errors
from paddle_comm._calls import tensor_reader
from paddle_comm._errors import CommError
from paddle_comm._native import SharedMemory

_MESSAGE_BYTES = 2048


class Topology(NamedTuple):
    hosts: list[list[int]]
    """The ranks within the group, in sets that share memory, ordered by their first rank."""
    memory: SharedMemory
    """This rank's end of its set's memory."""
    obstacles: list[str]
    """Why ranks of one machine do not share memory."""


def single_rank_shm(timeout: float = 1.0) -> SharedMemory:
    """The core for this rank by itself, which needs nothing shared."""
    return _open([dist.get_rank()], timeout)


def connect(group: Group, timeout: float) -> Topology:
    """A collective. If there is any obstacle, every rank warns once."""
    try:
        memory, mistake = single_rank_shm(timeout), None
    except ValueError as error:  # a bad setting, which the other ranks must not wait for
        mistake = str(error)
    places = all_gather_json(group, {**_host_identity(), "mistake": mistake})
    for rank, place in zip(group.ranks, places, strict=True):
        if place["mistake"]:
            raise ValueError(f"on rank {rank}, {place['mistake']}")

    hosts, obstacles = _group_by_host(group, places)
    ours = next(ranks for ranks in hosts if group.rank in ranks)
    shared, causes = _share(group, ours, timeout)
    for ranks in list(hosts):
        if failed := [rank for rank in ranks if causes[rank]]:
            obstacles.append(f"rank {group.ranks[failed[0]]} {causes[failed[0]]}")
            hosts.remove(ranks)
            hosts.extend([rank] for rank in ranks)
    if obstacles:
        warnings.warn(
            f"paddle-comm falls back to Paddle's slower process group: {'; '.join(obstacles)}.",
            RuntimeWarning,
            stacklevel=3,
        )
    return Topology(sorted(hosts), shared if shared and ours in hosts else memory, obstacles)


def _host_identity() -> dict[str, str]:
    """Ranks can open each other's memory if they agree on both of these."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        processes = Path("/proc/self/ns/pid").stat().st_ino
    except OSError:
        boot, processes = socket.gethostname(), 0
    label = os.environ.get("PADDLE_COMM_HOST", "").strip()[:100]
    return {"machine": f"{boot} {label}", "account": f"{processes} {os.geteuid()}"}


def _group_by_host(group: Group, places: list[dict[str, str]]) -> tuple[list[list[int]], list[str]]:
    machines: dict[str, dict[str, list[int]]] = {}
    for rank, place in enumerate(places):
        machines.setdefault(place["machine"], {}).setdefault(place["account"], []).append(rank)
    hosts: list[list[int]] = []
    obstacles = []
    for accounts in machines.values():
        hosts += accounts.values()
        if len(accounts) > 1:
            first, second, *_ = (group.ranks[ranks[0]] for ranks in accounts.values())
            obstacles.append(
                f"ranks {first} and {second} share a machine, but not a user and a PID namespace"
            )
    return hosts, obstacles


def _share(group: Group, ours: list[int], timeout: float) -> tuple[SharedMemory | None, list[str]]:
    """Open our host's memory. Also gives each rank's reason for failing to, or an empty one."""
    memory, cause = None, ""

    def attempt(*address: int) -> None:
        nonlocal memory, cause
        try:
            memory = _open([group.ranks[rank] for rank in ours], timeout, *address)
        except CommError as error:
            cause = str(error)

    token = secrets.randbits(63)
    if group.rank == ours[0]:
        attempt(token)
    address = all_gather_json(group, memory and [token, os.getpid(), memory.fd])[ours[0]]
    if group.rank != ours[0] and address:
        attempt(*address)
    return memory, all_gather_json(group, cause)


def _open(
    ranks: list[int], timeout: float, token: int = 0, pid: int = 0, fd: int = 0
) -> SharedMemory:
    isa = os.environ.get("PADDLE_COMM_ISA", "").strip().lower()[:100]
    rank = ranks.index(dist.get_rank())
    return SharedMemory(tensor_reader(), rank, ranks, timeout, isa, token, pid, fd)


def all_gather_json(group: Group, value: object) -> list[Any]:
    """Each rank's small JSON value."""
    message = json.dumps(value, ensure_ascii=False).encode(errors="replace").ljust(_MESSAGE_BYTES)
    place = paddle.CPUPlace() if group.backend.lower() == "gloo" else None
    with wrap_paddle_errors("process group", group):
        rows = gather_rows(paddle.to_tensor(np.frombuffer(message, "u1"), place=place), group)
    try:
        return [json.loads(row.tobytes()) for row in rows.numpy()]
    except ValueError:
        raise CommError(
            f"the ranks disagree: not all of {group.ranks} are creating a communicator"
        ) from None
