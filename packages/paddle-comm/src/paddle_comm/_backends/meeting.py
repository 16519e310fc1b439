"""Lets ranks exchange small values through Paddle's store, before they are connected."""

import json
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import paddle.distributed as dist

from paddle_comm._errors import CommError
from paddle_comm._private import global_store

_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 2e-4, 2e-2
# A longer gap between two polls is a suspension of this process, which is no peer's fault.
_LONGEST_GAP_SECONDS = 0.2

_store_lock = threading.Lock()  # The store has one connection for the whole process.
_meetings_held: Counter[str] = Counter()


@cache
def _connect_store() -> Any:
    """Return Paddle's store. With Nagle's algorithm on, each of its calls would take 40 ms."""
    store = global_store()
    address = os.environ.get("PADDLE_MASTER") or os.environ.get("PADDLE_TRAINER_ENDPOINTS", "")
    ports = {os.environ.get("MASTER_PORT"), address.split(",")[0].rpartition(":")[2]}
    # Paddle does not expose the socket.
    for fd in (int(path.name) for path in Path("/proc/self/fd").iterdir()):
        with suppress(OSError), socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as own:
            if isinstance(peer := own.getpeername(), tuple) and str(peer[1]) in ports:
                own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return store


class Meeting:
    """A series of exchanges among some ranks.

    The ranks must start their meetings of one `purpose` in the same order. The store's own waits
    have a fixed timeout and cannot be interrupted, so this polls.

    Attributes:
        key: A name that all the ranks agree on, and that no other meeting has.
        ranks: The members' global ranks.
        rank: This process's index in `ranks`.
    """

    def __init__(self, purpose: str, ranks: Sequence[int], timeout: float) -> None:
        self.ranks = list(ranks)
        self.rank = self.ranks.index(dist.get_rank())
        self._purpose, self._timeout = purpose, timeout
        name = f"paddle-comm/{purpose}/{self.ranks}"
        _meetings_held[name] += 1
        self.key = f"{name}/{_meetings_held[name]}"
        self._exchanges = 0

    def all_gather(self, value: object) -> list[Any]:
        """Return each rank's JSON value. Raise `CommError` if one is late."""
        self._exchanges += 1
        step = self._exchanges
        self._call("set", f"{step}/value/{self.rank}", json.dumps(value))
        self._call("add", f"{step}/arrived/{self.rank}", 1)
        self._call("add", f"{step}/arrived", 1)

        waited, pause = 0.0, _FIRST_POLL_SECONDS
        while True:
            start = time.monotonic()
            if self._count("failed"):  # A rank that comes too late learns the cause too.
                raise CommError(self._call("get", "cause").decode())
            if self._count(f"{step}/arrived") == len(self.ranks):
                break
            if waited > self._timeout:
                self._give_up(step)
            time.sleep(pause)
            waited += min(time.monotonic() - start, _LONGEST_GAP_SECONDS)
            pause = min(2 * pause, _LAST_POLL_SECONDS)
        peers = range(len(self.ranks))
        return [json.loads(self._call("get", f"{step}/value/{peer}")) for peer in peers]

    def _give_up(self, step: int) -> None:
        late = [
            f"rank {rank}"
            for peer, rank in enumerate(self.ranks)
            if not self._count(f"{step}/arrived/{peer}")
        ]
        if late:
            cause = (
                f"{' and '.join(late)} did not join in creating the {self._purpose} of ranks "
                f"{self.ranks} within the timeout of {self._timeout:g} s"
            )
            self._call("set", "cause", cause)
            self._call("add", "failed", 1)
            raise CommError(cause)

    def _count(self, name: str) -> int:
        return int(self._call("add", name, 0))

    def _call(self, method: str, name: str, *arguments: object) -> Any:
        try:
            with _store_lock:
                return getattr(_connect_store(), method)(f"{self.key}/{name}", *arguments)
        except Exception as error:  # Paddle's errors are of many types.
            raise CommError(
                f"cannot create the {self._purpose} of ranks {self.ranks}: rank 0, which holds "
                "Paddle's store, has exited or cannot be reached"
            ) from error
