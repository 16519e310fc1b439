"""Finds which ranks of a group share a host, and connects them.

A "host" here is a set of ranks that can share memory. Ranks of one machine that cannot do so count
as separate hosts. CPU ranks meet through Paddle's store, and GPU ranks through their own group.
"""

import json
import os
import secrets
import socket
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from paddle_comm._backends import bridge
from paddle_comm._backends.base import gather_rows, place_for, serves_cpu, wrap_paddle_errors
from paddle_comm._backends.meeting import Meeting
from paddle_comm._calls import tensor_reader
from paddle_comm._errors import CommError
from paddle_comm._native import SharedMemory

_MESSAGE_BYTES = 2048
# Settings are sent to the other ranks, so they must fit in a message.
_MAX_SETTING_LENGTH = 100


class _HasDescriptor(Protocol):
    @property
    def fd(self) -> int: ...


Memory = TypeVar("Memory", bound=_HasDescriptor)
AllGather = Callable[[object], list[Any]]


class Topology(NamedTuple):
    """How a group's ranks are spread over hosts."""

    hosts: list[list[int]]
    """Each host's ranks within the group. The hosts are ordered by their first rank."""
    local_shm: SharedMemory
    """This rank's handle on its host's shared memory."""
    fallback_reasons: list[str]
    """The reasons why some ranks of one machine do not share memory."""
    network: Group | None = None
    """The bridge's own group between the hosts. Without one, Paddle's group carries the bytes."""


def single_rank_shm(timeout: float = 1.0) -> SharedMemory:
    """Return the C++ core for this rank alone, which shares nothing."""
    return _open_shm([dist.get_rank()], timeout)


def unshared(size: int) -> Topology:
    """Return the topology in which each rank is its own host. This is not a collective."""
    return Topology([[rank] for rank in range(size)], single_rank_shm(), fallback_reasons=[])


def connect(group: Group, timeout: float) -> Topology:
    """Find a communicator's topology. This is a collective, and after a fallback all ranks warn."""
    meeting = Meeting("communicator", group.ranks, timeout) if serves_cpu(group) else None
    all_gather = meeting.all_gather if meeting else partial(all_gather_json, group)
    hosts, reasons = _find_hosts(group.ranks, all_gather)
    local_shm = _open_host(_open_shm, group.ranks, hosts, reasons, all_gather, timeout)
    _warn_of(reasons, "Paddle's slower process group")
    local_shm = local_shm or single_rank_shm(timeout)

    network = None
    if meeting and len(hosts) == 1:
        local_shm.check_same_call("connect")  # Rank 0 may exit once no rank needs its store.
    elif meeting and not any(all_gather(bridge.why_unavailable())):
        process_group = _connect_hosts(meeting, timeout, bridge.NO_RING)
        network = Group(group.rank, bridge.NO_RING, group.ranks, process_group)
    return Topology(sorted(hosts), local_shm, reasons, network)


def connect_process_group(purpose: str, ranks: Sequence[int], timeout: float, ring_id: int) -> Any:
    """Return one of the bridge's groups. This is a collective, and all warn of a fallback."""
    meeting = Meeting(purpose, ranks, timeout)
    hosts, reasons = _find_hosts(meeting.ranks, meeting.all_gather)
    host = None
    if len(hosts) == 1:
        host = _open_host(
            _open_bridge_host, meeting.ranks, hosts, reasons, meeting.all_gather, timeout
        )
    _warn_of(reasons, "gloo")
    if host is None:
        return _connect_hosts(meeting, timeout, ring_id)
    process_group = host.group(ring_id)
    _wait_for_all(process_group)
    return process_group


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


def _find_hosts(ranks: list[int], all_gather: AllGather) -> tuple[list[list[int]], list[str]]:
    """Return each host's ranks, and a reason for each machine that holds several hosts."""
    setting_error = None
    try:
        single_rank_shm()
    except ValueError as error:  # Report a bad setting to all, so that no rank waits for this one.
        setting_error = str(error)
    identities = all_gather({**_host_identity(), "error": setting_error})

    machines: dict[str, dict[str, list[int]]] = {}
    for rank, identity in enumerate(identities):
        if identity["error"]:
            raise ValueError(f"on rank {ranks[rank]}, {identity['error']}")
        accounts = machines.setdefault(identity["machine"], {})
        accounts.setdefault(identity["account"], []).append(rank)
    hosts: list[list[int]] = []
    reasons = []
    for accounts in machines.values():
        hosts += accounts.values()
        if len(accounts) > 1:
            first, second, *_ = (ranks[members[0]] for members in accounts.values())
            reasons.append(
                f"ranks {first} and {second} share a machine, but not a user and a PID namespace"
            )
    return hosts, reasons


def _open_host(
    open_memory: Callable[..., Memory],
    ranks: list[int],
    hosts: list[list[int]],
    reasons: list[str],
    all_gather: AllGather,
    timeout: float,
) -> Memory | None:
    """Create each host's memory on its first rank, and open that memory on the others.

    A host where that fails is split up in `hosts`, and gets an entry in `reasons`. Its ranks return
    None.
    """
    rank = ranks.index(dist.get_rank())
    members = next(host for host in hosts if rank in host)
    open_own = partial(open_memory, [ranks[member] for member in members], timeout)
    memory, error_text, address = None, "", None

    if rank == members[0]:
        token = secrets.randbits(63)
        try:
            memory = open_own(token=token)
            address = {"token": token, "pid": os.getpid(), "fd": memory.fd}
        except CommError as error:
            error_text = str(error)
    address = all_gather(address)[members[0]]
    if rank != members[0] and address is not None:
        try:
            memory = open_own(**address)
        except CommError as error:
            error_text = str(error)

    errors = all_gather(error_text)
    for host in list(hosts):
        if failed := [member for member in host if errors[member]]:
            reasons.append(f"rank {ranks[failed[0]]} {errors[failed[0]]}")
            hosts.remove(host)
            hosts.extend([member] for member in host)
    return None if any(errors[member] for member in members) else memory


def _connect_hosts(meeting: Meeting, timeout: float, ring_id: int) -> Any:
    try:
        process_group = bridge.load().across_hosts(
            meeting.key, meeting.rank, meeting.ranks, timeout, _isa(), ring_id
        )
    except Exception as error:  # gloo's errors are of many types.
        raise CommError(
            f"gloo cannot connect ranks {meeting.ranks}: {str(error).strip()}. Set "
            "GLOO_SOCKET_IFNAME to the network interface on which the hosts reach each other."
        ) from error
    _wait_for_all(process_group)
    return process_group


def _wait_for_all(process_group: Any) -> None:
    """Keep rank 0 from exiting, and so closing its store, while another rank still reads it."""
    process_group.barrier()


def _warn_of(reasons: list[str], fallback: str) -> None:
    if reasons:
        message = f"paddle-comm falls back to {fallback}: {'; '.join(reasons)}."
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def _open_shm(
    ranks: list[int], timeout: float, *, token: int = 0, pid: int = 0, fd: int = 0
) -> SharedMemory:
    rank = ranks.index(dist.get_rank())
    return SharedMemory(tensor_reader(), rank, ranks, timeout, _isa(), token, pid, fd)


def _open_bridge_host(
    ranks: list[int], timeout: float, *, token: int = 0, pid: int = 0, fd: int = 0
) -> Any:
    return bridge.load().Host(ranks.index(dist.get_rank()), ranks, timeout, _isa(), token, pid, fd)


def _isa() -> str:
    return read_setting("PADDLE_COMM_ISA").lower()
