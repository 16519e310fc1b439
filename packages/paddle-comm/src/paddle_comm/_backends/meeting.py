"""Lets ranks exchange small values through Paddle's store, before they are connected."""

import json
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import paddle.distributed as dist

from paddle_comm._errors import CommError
from paddle_comm._private import global_store

_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 2e-4, 2e-2

_store_lock = threading.Lock()  # The store has one connection for the whole process.
_meetings_held: Counter[str] = Counter()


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

        deadline, pause = time.monotonic() + self._timeout, _FIRST_POLL_SECONDS
        while True:
            if self._count("failed"):  # A rank that comes too late learns the cause too.
                raise CommError(self._call("get", "cause").decode())
            if self._count(f"{step}/arrived") == len(self.ranks):
                break
            if time.monotonic() > deadline:
                self._give_up(step)
            time.sleep(pause)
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
                return getattr(global_store(), method)(f"{self.key}/{name}", *arguments)
        except Exception as error:  # Paddle's errors are of many types.
            raise CommError(
                f"cannot create the {self._purpose} of ranks {self.ranks}: rank 0, which holds "
                "Paddle's store, has exited or cannot be reached"
            ) from error
