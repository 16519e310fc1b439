"""Starts the ranks, passes signals on, stops the job when a rank fails, and leaves no process."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from math import inf

from paddle_comm._launcher import processes
from paddle_comm._launcher.job import Job, Outcome, environments
from paddle_comm._launcher.output import Merger
from paddle_comm._launcher.progress import Progress, Rank
from paddle_comm._launcher.rank import REPORTS

_ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
# A terminal sends these to a program's children too.
_FOR_GROUP = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGCONT}
FORWARDED = _ENDING | _FOR_GROUP | {signal.SIGUSR1, signal.SIGUSR2}

_TICK_SECONDS = 0.1
_CAUSE_SECONDS = 5  # After a witness has failed, the rank that it noticed has this long to show.
_INTERRUPTS_TO_KILL = 3  # A rank that waits inside Paddle's C++ never sees Ctrl-C.


class Supervisor:
    """Runs one job. It takes over its process, which must have no other child.

    Args:
        job: What to run.
        launcher: A pipe that yields the launcher's signals, and closes if the launcher dies.
    """

    def __init__(self, job: Job, launcher: int) -> None:
        self._job, self._launcher = job, launcher
        self._progress = Progress(job.ranks)
        self._children: dict[int, subprocess.Popen[bytes]] = {}  # by rank
        self._stdout = Merger(1, is_labelled=job.is_labelled)
        # With one pipe for both, a rank's two streams keep their order on a terminal.
        is_same = os.path.sameopenfile(1, 2)
        self._stderr = self._stdout if is_same else Merger(2, is_labelled=job.is_labelled)
        self._reports, self._reports_writer = os.pipe()
        os.set_blocking(self._reports, False)
        self._wakeups = processes.signal_pipe()
        signal.signal(signal.SIGCHLD, lambda *_: None)

        self._signals: list[int] = []
        self._now, self._is_suspended = 0.0, False  # This clock stands still after Ctrl-Z.
        self._signalled_at = -inf
        self._stop_at = self._kill_at = inf
        self._own_outcome: Outcome | None = None

    def run(self) -> Outcome:
        processes.adopt_orphans()
        try:
            with environments(self._job) as by_rank:
                self._start(by_rank)
                while self._running():
                    self._wait()
                    self._stop_if_failed()
            self._stop_orphans()
        finally:
            processes.kill_descendants()
        outcome = self._own_outcome or self._progress.outcome(set(self._signals))
        lost_output = self._drain(has_message=bool(outcome.message))
        return outcome if outcome.status else lost_output or outcome

    def _start(self, by_rank: list[dict[str, str]]) -> None:
        os.set_inheritable(self._reports_writer, True)
        mergers = self._stdout, self._stderr
        for number, environment in enumerate(by_rank):
            pipes = {merger: merger.open_pipe(number) for merger in set(mergers)}
            self._children[number] = subprocess.Popen(
                [sys.executable, *self._job.arguments],
                env={**environment, REPORTS: f"{number} {self._reports_writer}"},
                stdin=subprocess.DEVNULL if number else None,
                stdout=pipes[self._stdout],
                stderr=pipes[self._stderr],
                close_fds=False,  # The program may be given a path such as /dev/fd/63.
                process_group=0,
                preexec_fn=processes.die_with_parent,
            )
            for pipe in pipes.values():
                os.close(pipe)
        for merger in set(mergers):
            merger.start()

    def _running(self) -> list[Rank]:
        return [rank for rank in self._progress.ranks if rank.status is None]

    def _wait(self) -> None:
        """Wait for news, or for a moment, and take in all that has happened."""
        start = time.monotonic()
        pipes = self._launcher, self._wakeups, self._reports
        ready = select.select(pipes, [], [], _TICK_SECONDS)[0]
        if not self._is_suspended:
            self._now += time.monotonic() - start
        if self._wakeups in ready:
            os.read(self._wakeups, 4096)
        if self._launcher in ready:
            numbers = os.read(self._launcher, 4096)
            if not numbers:
                raise BrokenPipeError("the launcher has died")
            for number in numbers:
                self._forward(number)

        # A rank's reports precede its exit, so they are read after it is reaped, and noted before.
        exits = dict(processes.reap())
        with suppress(BlockingIOError):
            for line in os.read(self._reports, 1 << 20).splitlines():
                rank, kind, text = json.loads(line)
                self._progress.note(rank, kind, text, self._now)
        for rank in self._running():
            if (pid := self._children[rank.number].pid) in exits:
                self._progress.note_exit(rank.number, exits[pid])

    def _forward(self, number: int) -> None:
        self._signals.append(number)
        if number in _ENDING:
            self._signalled_at = self._now
        if number in (signal.SIGTSTP, signal.SIGCONT):
            self._is_suspended = number == signal.SIGTSTP
        if self._signals.count(signal.SIGINT) >= _INTERRUPTS_TO_KILL:
            self._own_outcome = Outcome(-signal.SIGINT, "SIGINT ended the job.")
            self._kill_at = self._now
        send = os.killpg if number in _FOR_GROUP else os.kill
        for rank in self._running():
            with suppress(ProcessLookupError):  # It has left its process group.
                send(self._children[rank.number].pid, number)

    def _stop_if_failed(self) -> None:
        if self._kill_at == inf:
            if failed := self._progress.first_failure():
                delay = _CAUSE_SECONDS if failed.noticed else 0
                self._stop_at = min(self._stop_at, self._now + delay)
            elif reason := self._progress.why_ranks_cannot_meet(self._now):
                self._own_outcome, self._stop_at = Outcome(1, reason), self._now
            elif self._stdout.error:
                self._own_outcome, self._stop_at = self._lost_output(), self._now
            if self._now >= self._stop_at:
                self._kill_at = self._now + self._job.grace
                # Ranks that are acting on the user's signal are not sent a second one.
                if self._now > self._signalled_at + self._job.grace:
                    leaving = self._progress.leaving
                    self._stop([r for r in self._running() if r not in leaving], signal.SIGTERM)
        if self._now >= self._kill_at:
            self._stop(self._running(), signal.SIGKILL)

    def _stop(self, ranks: list[Rank], number: int) -> None:
        for rank in ranks:
            rank.is_stopped = True
            os.kill(self._children[rank.number].pid, number)
            os.kill(self._children[rank.number].pid, signal.SIGCONT)

    def _stop_orphans(self) -> None:
        """Ask what the ranks have left behind to exit, and wait for the rest of the grace time."""
        deadline = min(self._kill_at, self._now + self._job.grace)
        asked: set[int] = set()
        while (orphans := set(processes.children())) and self._now < min(deadline, self._kill_at):
            for pid in orphans - asked:
                os.kill(pid, signal.SIGTERM)
            asked |= orphans
            self._wait()

    def _drain(self, *, has_message: bool) -> Outcome | None:
        """Wait for the reader of the output. If some is lost, return why."""
        mergers = {self._stdout, self._stderr}
        for merger in mergers:
            merger.finish(end_line=has_message and merger is self._stderr)
        start = self._now
        for merger in mergers:
            merger.join(1)
            while merger.is_alive():
                self._wait()
                endings = [number for number in self._signals if number in _ENDING]
                if endings and (self._signalled_at > start or self._now > start + self._job.grace):
                    return Outcome(-endings[-1])
        return self._lost_output()

    def _lost_output(self) -> Outcome | None:
        error = self._stdout.error
        if isinstance(error, BrokenPipeError):
            return Outcome(128 + signal.SIGPIPE)
        return Outcome(2, f"cannot write to standard output: {error.strerror}.") if error else None
