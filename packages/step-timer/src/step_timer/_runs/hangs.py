"""Decides whether a run hangs, which rank is the cause, and where the others wait."""

import signal
from collections import Counter, defaultdict
from dataclasses import dataclass

from step_timer._events import stack as flags
from step_timer._events.stack import Frame, Stack
from step_timer._runs.log_ends import Log, Stop
from step_timer._runs.selection import Run
from step_timer._wording import duration, listed, place

_DYING_SECONDS = 5.0
"""A process that fails within this time of a stop's end, as after a timeout, did not recover."""
_MAX_PLACES = 3


@dataclass(kw_only=True)
class Hang:
    since: float
    seconds: float
    steps: int
    culprits: list[Log]
    """It is empty if no rank stands out."""
    stack: Stack
    waiting: dict[Frame | None, list[int]]
    """The other ranks, by the line on which they wait."""
    summary: str
    advice: str


def diagnose(run: Run) -> Hang | None:
    """Return the hang in which the run is now, or in which it ended."""
    if run.launch and run.launch.status == 0 and not run.launch.was_signalled:
        return None
    stops = {id(log): stop for log in run.logs if (stop := _final_stop(log, run))}
    if not stops:
        return None
    until = min(stop.until for stop in stops.values())
    since = max(stop.since for stop in stops.values())
    others = [log for log in run.logs if id(log) not in stops]
    if until <= since or any(not _has_left(log, until) for log in others):
        return None  # some rank is still at work
    stopped = [(log, stops[id(log)]) for log in run.logs if id(log) in stops]
    culprits = _first_to_leave(others) or _least_advanced(stopped)
    missing = set(range(run.logs[0].world_size or 0)) - {log.rank for log in run.logs}
    if missing and not others and all(_is_waiting(stop) for _, stop in stopped):
        culprits = []
    waiting = defaultdict(list)
    for log, stop in stopped:
        if log not in culprits:
            waiting[_innermost(stop.stack)].append(log.rank or 0)
    steps = min(log.steps for log in run.logs)
    when = f"after step {steps:,}" if steps else "before the first step"
    sentences = [f"Nothing has moved for {duration(until - since)}, {when}."]
    stack, advice = stopped[0][1].stack, _NO_CULPRIT
    if culprits:
        culprit_stop = stops.get(id(culprits[0]))
        stack = culprit_stop.stack if culprit_stop else culprits[0].last_stack
        sentence, advice = _blame(culprits, culprit_stop)
        sentences.append(sentence)
    elif missing:
        sentences.append(f"There is no log of rank {listed(sorted(missing))}.")
        advice = _MISSING
    for frame, ranks in sorted(waiting.items(), key=lambda item: -len(item[1]))[:_MAX_PLACES]:
        who = f"Ranks {listed(ranks)} wait" if len(ranks) > 1 else f"Rank {ranks[0]} waits"
        sentences.append(f"{who} at {place(frame)}.")
    if len(waiting) > _MAX_PLACES:
        sentences.append(f"Others wait on {len(waiting) - _MAX_PLACES} more lines.")
    return Hang(
        since=since,
        seconds=until - since,
        steps=steps,
        culprits=culprits,
        stack=stack,
        waiting=dict(waiting),
        summary=" ".join(sentences),
        advice=advice,
    )


_STUCK = (
    "Find what that line waits for, such as storage, a lock or a server, and give it a timeout."
)
_LEFT = (
    "Every rank must make the same steps and the same collectives. Check that the ranks have "
    "equally many batches, and that they decide together when to stop."
)
_SILENT = "Look in the logs of that host, and for its process. Run `step-timer report` there."
_NO_CULPRIT = (
    "No rank is behind the others. Check the network and the devices, and that every rank calls "
    "the same collectives in the same order."
)
_MISSING = "Check that those ranks have started. If their logs are on another host, copy them here."


def _final_stop(log: Log, run: Run) -> Stop | None:
    stop = log.stop
    if not stop or not (stop.is_over or log.is_closed):
        return stop
    has_failed = log.has_failed or bool(
        run.launch and (run.exit_status or run.launch.was_signalled)
    )
    has_ended = log.is_closed or run.is_over
    is_last = stop.steps >= log.steps and log.end_time - stop.until < _DYING_SECONDS
    return stop if has_failed and has_ended and is_last else None


def _has_left(log: Log, until: float) -> bool:
    """Whether a rank ended, or fell silent, well before the others' stop did."""
    return until - log.end_time > (log.hang_after / 2 if log.is_closed else log.hang_after * 0.8)


def _first_to_leave(logs: list[Log]) -> list[Log]:
    return sorted(logs, key=lambda log: log.end_time)


def _is_waiting(stop: Stop) -> bool:
    return not {flags.COLLECTIVE, flags.DISTRIBUTED}.isdisjoint(stop.stack.flags)


def _least_advanced(stopped: list[tuple[Log, Stop]]) -> list[Log]:
    """Narrow the ranks down by each sign in turn.

    With NCCL, a waiting host is in no collective, but at its next synchronization. It has then got
    further than the rank that it waits for.
    """
    places = Counter(_innermost(stop.stack) for _, stop in stopped)
    signs = {
        id(log): (
            _is_waiting(stop),
            not stop.holds_gil,
            stop.steps,
            stop.has_begun_step,
            stop.collectives,
            places[_innermost(stop.stack)],
        )
        for log, stop in stopped
    }
    least = min(signs.values())
    suspects = [log for log, _ in stopped if signs[id(log)] == least]
    return [] if len(suspects) == len(stopped) > 1 else suspects


def _blame(culprits: list[Log], stop: Stop | None) -> tuple[str, str]:
    log, *rest = culprits
    who = log.label.capitalize() + ("" if log.rank is None else f" on {log.host}")
    also = f" So has rank {listed([other.rank or 0 for other in rest])}." if rest else ""
    if stop is None:
        frame = _innermost(log.last_stack)
        if not (log.is_closed or log.exit_status):
            return (
                f"{who} has fallen silent: it was killed, or a call holds the GIL.{also}",
                _SILENT,
            )
        where = (
            "" if frame is None else f" {'at' if log.error else 'from its loop at'} {place(frame)}"
        )
        return f"{who} has left ({ending(log)}){where}.{also}", _LEFT
    where = place(_innermost(stop.stack))
    if stop.stack.call:
        where += f", which calls {stop.stack.call}"
    if _is_waiting(stop):
        return f"{who} has gone to another collective than the others, at {where}.{also}", _LEFT
    gil = ", in a call that holds the GIL" if stop.holds_gil else ""
    return f"{who} has stopped at {where}{gil}.{also}", _STUCK


def _innermost(stack: Stack) -> Frame | None:
    return stack.frames[0] if stack.frames else None


def ending(log: Log) -> str:
    """Describe how a process ended, as far as that is known."""
    if log.error:
        return log.error
    if log.exit_status:
        return describe_status(log.exit_status)
    return "exited" if log.is_closed else "no end in its log"


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    try:
        return f"killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"killed by signal {-status}"


class Announcer:
    """Words each hang once. A line that has recovered must hang for twice as long the next time."""

    def __init__(self) -> None:
        self._current: Hang | None = None
        self._longest: dict[Frame | None, float] = {}

    def message(self, hang: Hang | None) -> str | None:
        earlier, is_same = self._current, False
        if earlier and hang:
            is_same = abs(hang.since - earlier.since) < 1
        if earlier and not is_same:
            self._longest[_innermost(earlier.stack)], self._current = earlier.seconds, None
        if hang is None:
            return None
        if is_same or hang.seconds > 2 * self._longest.get(_innermost(hang.stack), 0):
            self._current = hang
            return None if is_same else f"the job may hang, and is left running. {hang.summary}"
        return None
