"""What is known of each rank, and so which one caused a failure.

The first process to exit is often not the cause. A peer can notice a failure, and exit, while the
failed rank still runs its exit handlers.
"""

import signal
from dataclasses import dataclass
from math import inf

from paddle_comm._launcher.job import Outcome


@dataclass
class Rank:
    number: int
    status: int | None = None
    """Its exit status, or minus the signal that ended it."""
    raised: str = ""
    """Its uncaught exception."""
    noticed: str = ""
    """Its first `CommError`, which makes it a witness of another rank's failure."""
    has_joined: bool = False
    is_stopped: bool = False
    """Whether the launcher ended it, so that its status says nothing."""

    @property
    def has_failed(self) -> bool:
        return bool(self.raised or (self.status and not self.is_stopped))


class Progress:
    """The ranks' reports and exit statuses so far.

    Attributes:
        ranks: Every rank.
        leaving: The ranks that have begun to exit, in the order in which they did.
    """

    def __init__(self, size: int) -> None:
        self.ranks = [Rank(number) for number in range(size)]
        self.leaving: list[Rank] = []
        self._join_timeout, self._join_deadline = inf, inf

    def note(self, number: int, kind: str, text: str, now: float) -> None:
        """Take a report from `rank._Reporter`."""
        rank = self.ranks[number]
        if rank.is_stopped:
            return
        if kind == "joining":
            rank.has_joined = True
            if self._join_deadline == inf:
                self._join_timeout, self._join_deadline = float(text), now + float(text)
        elif kind == "noticed":
            rank.noticed = text
        else:
            rank.raised = rank.raised or text
            self._note_leaving(rank)

    def note_exit(self, number: int, status: int) -> None:
        self.ranks[number].status = status
        self._note_leaving(self.ranks[number])

    def _note_leaving(self, rank: Rank) -> None:
        if rank not in self.leaving:
            self.leaving.append(rank)

    def first_failure(self) -> Rank | None:
        """Return the first rank to fail by itself, or else the first witness to fail."""
        failed = [rank for rank in self.leaving if rank.has_failed]
        return min(failed, key=lambda rank: bool(rank.noticed), default=None)

    def why_ranks_cannot_meet(self, now: float) -> str | None:
        """Paddle's own wait for the ranks would last 15 minutes, and name none of them."""
        absent = [rank for rank in self.ranks if not rank.has_joined]
        if not absent or self._join_deadline == inf:
            return None
        call = "init_parallel_env() or fleet.init()"
        if gone := [rank for rank in absent if rank.status == 0]:
            return f"{_names(gone)} exited without calling {call}, in which the others wait."
        if now > self._join_deadline:
            timeout = f"{self._join_timeout:g} s"
            return f"{_names(absent)} did not call {call} within the timeout of {timeout}."
        return None

    def outcome(self, forwarded_signals: set[int]) -> Outcome:
        """Say how the job ended, once every rank has exited."""
        rank = self.first_failure()
        if rank is None:
            return Outcome(0)
        status = 1 if rank.is_stopped or not rank.status else rank.status
        if -status in forwarded_signals:
            return Outcome(status, f"{_signal_name(-status)} ended the job.")
        if status < 0:
            ending, status = f"was killed by {_signal_name(-status)}", 128 - status
        else:
            ending = f"exited with status {status}"
        if not rank.noticed:
            cause = f": {rank.raised}" if rank.raised else "."
            return Outcome(status, f"rank {rank.number} failed first, and {ending}{cause}")
        message = f"{rank.noticed.rstrip('.')}. Rank {rank.number} reported that, and {ending}"
        if rank.raised and not rank.raised.startswith("CommError"):
            message += f" after {rank.raised}"
        earlier = self.leaving[: self.leaving.index(rank)]
        if finished := [peer for peer in earlier if peer.status == 0 and not peer.noticed]:
            message += f". Before it, {_names(finished)} had exited with status 0"
        return Outcome(status, f"{message}.")


def _names(ranks: list[Rank]) -> str:
    return " and ".join(f"rank {rank.number}" for rank in ranks)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
