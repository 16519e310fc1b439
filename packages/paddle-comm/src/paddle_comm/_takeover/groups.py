"""Creates the bridge's process groups in place of gloo's, and closes them at the exit."""

import atexit
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import paddle.distributed as dist
from paddle.distributed import collective, parallel
from paddle.distributed.communication.group import Group

from paddle_comm._backends import bridge, rendezvous
from paddle_comm._errors import CommError

_add_stock_group: Any = collective._add_new_group

_process_groups: list[Any] = []
_timeout: float | None = None


def is_installed() -> bool:
    return collective._add_new_group is _add_group


def install() -> None:
    bridge.load().take_over(_connect_mesh)
    for module in collective, parallel:
        vars(module).update(_new_process_group_impl=_defer_group, _add_new_group=_add_group)
    atexit.register(_leave)


def set_timeout(seconds: float) -> None:
    global _timeout
    _timeout = seconds


@contextmanager
def timeout_of(limit: timedelta | None) -> Iterator[None]:
    """Give the groups that are created in this block their own timeout, if there is a `limit`."""
    global _timeout
    usual = _timeout
    _timeout = usual if limit is None else limit.total_seconds()
    try:
        yield
    finally:
        _timeout = usual


def world() -> Group | None:
    return dist.get_group() if dist.is_initialized() else None


def connect_ring(ranks: Sequence[int], purpose: str, ring_id: int) -> Any:
    """Return a new process group, on which the ops with this `ring_id` run from now on."""
    process_group = _connect(ranks, purpose, ring_id)
    bridge.load().serve_ring(process_group)
    return process_group


def close(process_group: Any) -> None:
    """Finish the group's calls, and release its memory, threads and connections."""
    _process_groups.remove(process_group)
    process_group.close()


def synchronize() -> None:
    """Wait for every call that this rank has started, as a device's `synchronize` would."""
    for process_group in _process_groups:
        process_group.synchronize()


def _defer_group(*arguments: Any, **options: Any) -> None:
    """Paddle does not say here who the members are, so `_add_group` makes the group."""


def _add_group(group: Group) -> None:
    if group.rank >= 0 and len(group.ranks) > 1 and group.process_group is None:
        group._pg = connect_ring(group.ranks, "process group", group.id)
    _add_stock_group(group)


def _connect_mesh(ranks: Sequence[int]) -> Any:
    """Return a group for `reshard`, which names only its ranks."""
    return _connect(ranks, "mesh group", bridge.NO_RING)


def _connect(ranks: Sequence[int], purpose: str, ring_id: int) -> Any:
    timeout = _timeout or dist.ParallelEnv().pg_timeout / 1000
    _process_groups.append(rendezvous.connect_process_group(purpose, ranks, timeout, ring_id))
    return _process_groups[-1]


def _leave() -> None:
    """Deliver what is still queued, or else tell the peers in every group why this rank stops."""
    causes = list(filter(None, (process_group.failure() for process_group in _process_groups)))
    if not causes and not hasattr(sys, "last_value"):  # which an uncaught exception sets
        try:
            for process_group in _process_groups:
                process_group.flush()
        except CommError as error:
            _spread(str(error).encode())
            with suppress(OSError):
                sys.stdout.flush()
                print(f"paddle_comm.CommError, at the exit: {error}", file=sys.stderr, flush=True)
            os._exit(1)  # An exception here would leave the exit status at 0.
    elif causes:
        _spread(causes[0])


def _spread(cause: bytes) -> None:
    """Without this, a rank of another group would blame this one, and not the first to fail."""
    for process_group in _process_groups:
        process_group.record_fault(cause)
