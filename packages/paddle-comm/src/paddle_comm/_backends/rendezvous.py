"""Finds which ranks of a group share a host, and opens each host's shared memory.

A "host" here is a set of ranks that can share memory. Ranks of one machine that cannot do so count
as separate hosts.
"""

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

from paddle_comm._backends.base import gather_rows, place_for, wrap_paddle_errors
from paddle_comm._calls import tensor_reader
from paddle_comm._errors import CommError
from paddle_comm._native import SharedMemory

_MESSAGE_BYTES = 2048
# Settings are sent to the other ranks, so they must fit in a message.
_MAX_SETTING_LENGTH = 100


class Topology(NamedTuple):
    """How a group's ranks are spread over hosts."""

    hosts: list[list[int]]
    """Each host's ranks within the group. The hosts are ordered by their first rank."""
    local_shm: SharedMemory
    """This rank's handle on its host's shared memory."""
    fallback_reasons: list[str]
    """The reasons why some ranks of one machine do not share memory."""


def single_rank_shm(timeout: float = 1.0) -> SharedMemory:
    """Return the C++ core for this rank alone, which shares nothing."""
    return _open_shm([dist.get_rank()], timeout)


def unshared(size: int) -> Topology:
    """Return the topology in which each rank is its own host. This is not a collective."""
    return Topology([[rank] for rank in range(size)], single_rank_shm(), fallback_reasons=[])


def connect(group: Group, timeout: float) -> Topology:
    """Find the group's topology. This is a collective, and after a fallback every rank warns."""
    try:
        private_shm, setting_error = single_rank_shm(timeout), None
    except ValueError as error:  # Report a bad setting to all, so that no rank waits for this one.
        setting_error = str(error)
    identities = all_gather_json(group, {**_host_identity(), "error": setting_error})
    for rank, identity in zip(group.ranks, identities, strict=True):
        if identity["error"]:
            raise ValueError(f"on rank {rank}, {identity['error']}")

    hosts, reasons = _group_by_host(group, identities)
    local_ranks = next(ranks for ranks in hosts if group.rank in ranks)
    local_shm, errors = _open_host_shm(group, local_ranks, timeout)
    for ranks in list(hosts):
        if failed := [rank for rank in ranks if errors[rank]]:
            reasons.append(f"rank {group.ranks[failed[0]]} {errors[failed[0]]}")
            hosts.remove(ranks)
            hosts.extend([rank] for rank in ranks)
    if reasons:
        warnings.warn(
            f"paddle-comm falls back to Paddle's slower process group: {'; '.join(reasons)}.",
            RuntimeWarning,
            stacklevel=3,
        )
    if local_shm is None or local_ranks not in hosts:
        local_shm = private_shm
    return Topology(sorted(hosts), local_shm, reasons)


def all_gather_json(group: Group, value: object) -> list[Any]:
    """Return each rank's small JSON value, through Paddle's process group."""
    message = json.dumps(value, ensure_ascii=False).encode(errors="replace").ljust(_MESSAGE_BYTES)
    place = place_for(group)
    with wrap_paddle_errors("process group", group):
        rows = gather_rows(paddle.to_tensor(np.frombuffer(message, np.uint8), place=place), group)
    try:
        return [json.loads(row.tobytes()) for row in rows.numpy()]
    except ValueError:
        raise CommError(
            f"the ranks disagree: not all of {group.ranks} are creating a communicator"
        ) from None


def read_setting(name: str) -> str:
    """Return an environment variable's value, trimmed to fit in a message."""
    return os.environ.get(name, "").strip()[:_MAX_SETTING_LENGTH]


def _host_identity() -> dict[str, str]:
    """Identify this rank's host. Ranks can open each other's memory if both entries are equal."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        pid_namespace = Path("/proc/self/ns/pid").stat().st_ino
    except OSError:
        boot_id, pid_namespace = socket.gethostname(), 0
    return {
        "machine": f"{boot_id} {read_setting('PADDLE_COMM_HOST')}",
        "account": f"{pid_namespace} {os.geteuid()}",
    }


def _group_by_host(
    group: Group, identities: list[dict[str, str]]
) -> tuple[list[list[int]], list[str]]:
    """Return each host's ranks, and a reason for each machine that holds several hosts."""
    machines: dict[str, dict[str, list[int]]] = {}
    for rank, identity in enumerate(identities):
        accounts = machines.setdefault(identity["machine"], {})
        accounts.setdefault(identity["account"], []).append(rank)
    hosts: list[list[int]] = []
    reasons = []
    for accounts in machines.values():
        hosts += accounts.values()
        if len(accounts) > 1:
            first, second, *_ = (group.ranks[ranks[0]] for ranks in accounts.values())
            reasons.append(
                f"ranks {first} and {second} share a machine, but not a user and a PID namespace"
            )
    return hosts, reasons


def _open_host_shm(
    group: Group, local_ranks: list[int], timeout: float
) -> tuple[SharedMemory | None, list[str]]:
    """Create the host's memory on its first rank, and open that memory on the others.

    Returns this rank's handle if it has one, and every rank's error, which is empty on success.
    """
    global_ranks = [group.ranks[rank] for rank in local_ranks]
    leader = local_ranks[0]
    shm, error_text, address = None, "", None

    if group.rank == leader:
        token = secrets.randbits(63)
        try:
            shm = _open_shm(global_ranks, timeout, token=token)
            address = {"token": token, "pid": os.getpid(), "fd": shm.fd}
        except CommError as error:
            error_text = str(error)
    address = all_gather_json(group, address)[leader]
    if group.rank != leader and address is not None:
        try:
            shm = _open_shm(global_ranks, timeout, **address)
        except CommError as error:
            error_text = str(error)
    return shm, all_gather_json(group, error_text)


def _open_shm(
    global_ranks: list[int], timeout: float, *, token: int = 0, pid: int = 0, fd: int = 0
) -> SharedMemory:
    isa = read_setting("PADDLE_COMM_ISA").lower()
    rank = global_ranks.index(dist.get_rank())
    return SharedMemory(tensor_reader(), rank, global_ranks, timeout, isa, token, pid, fd)
