"""The device time of each recorded event, which is read only after the device has reached it.

This module owns all of the timer's device objects. A forked child must neither use nor destroy its
parent's: the destructor of a CUDA event aborts the child. So they stay alive until the process that
made them releases them, which needs no hook at the fork.
"""

from collections import deque
from functools import cache
from math import isnan, nan
from os import getpid
from threading import get_ident
from typing import Any, NamedTuple

from step_timer._events.clocks import Clock, CopyFromElsewhere

MAX_IN_FLIGHT = 4096
"""If the device falls further behind, the oldest events are left unmeasured."""
_SPARE_EVENTS = 16
"""A pause may begin anywhere, even inside the framework, so it only takes events that exist."""


@cache
def kept_alive() -> list[object]:
    """Return the list whose items are never destroyed, not even when the interpreter exits."""
    import ctypes

    kept: list[object] = []
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
    return kept


class _Pause(NamedTuple):
    """The host's time at the start of a pause, and the events at its two ends."""

    start: float
    first: Any
    event: Any


class _Wait(NamedTuple):
    """The events at the two ends of a collective, and the list whose last item sums such times."""

    totals: list[float]
    first: Any
    event: Any


_BETWEEN_MARKS = {_Pause, _Wait, CopyFromElsewhere}
"""The queue also holds these, which have an `event` but end no interval."""


class DeviceTimes:
    """A queue of device events in flight, and a pool of those that can be recorded again."""

    def __init__(self, clock: Clock, earlier_events: int) -> None:
        self._clock = clock
        self._process, self._thread = getpid(), get_ident()
        self._owned: dict[int, Any] = {}
        """Every event and staged count, by its id."""
        self._in_flight: deque[Any] = deque()
        self._free: list[Any] = []
        self._previous: Any = None
        self.seconds: list[float] = [nan] * earlier_events
        """Each resolved event's interval, or NaN. The buffer removes the ones it has written."""
        self.was_reached: list[bool] = [False] * earlier_events
        self.pauses: dict[float, tuple[float, float]] = {}
        """By a pause's start, the device's seconds from the last event to it, and during it."""
        kept_alive().append(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a copy, which has events of its own. Version 0.1.0 had fewer attributes."""
        vars(self).update({"pauses": {}} | state)
        self._process, self._thread, self._owned = getpid(), get_ident(), {}

    @property
    def is_inherited(self) -> bool:
        return self._process != getpid()

    def start(self) -> None:
        """Give the first interval an event to start from."""
        self.record()
        self._previous = self._in_flight.pop()

    def record(self) -> None:
        clock, free, queue, event = self._clock, self._free, self._in_flight, None
        if self._process == getpid() and clock.is_usable():
            while len(free) <= _SPARE_EVENTS:
                free.append(self._new_event())
            clock.record(event := free.pop())
        queue.append(event)
        if len(queue) > MAX_IN_FLIGHT:
            self.poll()
            while len(queue) > MAX_IN_FLIGHT:
                self._advance(is_ready=False)

    def stage(self, count: Any) -> Any:
        """Start to copy a count to the host, if that is possible now. `release` frees the copy."""
        copy = self._own(self._clock.stage(count)) if self._is_usable() else None
        if isinstance(copy, CopyFromElsewhere):
            self._in_flight.append(copy)  # the step's event is read only after the copy's
        return copy

    def release(self, staged: Any) -> None:
        self._owned.pop(id(staged), None)

    def pause_event(self) -> Any:
        """Record an event at the start or the end of a pause, on any thread, or return None."""
        try:
            is_allowed = get_ident() == self._thread or getattr(self._clock, "any_thread", False)
            if is_allowed and len(self._free) > 1 and self._is_usable():
                self._clock.record(event := self._free.pop())
                return event
        except Exception:  # a device that has failed stops the recorder at its next mark
            return None
        return None

    def end_pause(self, start: float, first: Any, *, is_kept: bool) -> None:
        """The host queues nothing in a pause, so the device is idle between its two events."""
        if is_kept and (last := self.pause_event()) is not None:
            self._in_flight.append(_Pause(start, first, last))
        else:
            self._free.append(first)

    def wait_event(self) -> Any:
        """Record an event at the start or the end of a collective, or return None."""
        if not self._is_usable():
            return None
        event = self._free.pop() if len(self._free) > _SPARE_EVENTS else self._new_event()
        self._clock.record(event)
        return event

    def end_wait(self, totals: list[float], first: Any) -> None:
        if (last := self.wait_event()) is not None:
            self._in_flight.append(_Wait(totals, first, last))

    def _new_event(self) -> Any:
        return self._own(self._clock.event())

    def poll(self) -> None:
        self._thread = get_ident()
        queue, is_ready = self._in_flight, self._clock.is_ready
        if not self._is_usable() or (self._previous is not None and not is_ready(self._previous)):
            return
        while queue:
            if type(event := queue[0]) in _BETWEEN_MARKS:
                event = event.event
            if event is not None and not is_ready(event):
                return
            self._advance(is_ready=event is not None)

    def abandon_pending(self) -> None:
        while self._in_flight:
            self._advance(is_ready=False)

    def close(self) -> None:
        """Let the device objects go, unless they are a parent process's."""
        if not self.is_inherited and self in kept_alive():
            kept_alive().remove(self)

    def _is_usable(self) -> bool:
        return self._process == getpid() and self._clock.is_usable()

    def _own(self, value: Any) -> Any:
        self._owned[id(value)] = value
        return value

    def _advance(self, *, is_ready: bool) -> None:
        event, previous = self._in_flight.popleft(), self._previous
        is_known = is_ready and previous is not None
        if type(event) in _BETWEEN_MARKS:
            if type(event) is _Pause:
                start, first, last = event
                if is_known and self._clock.is_ready(first):
                    seconds = self._clock.seconds
                    self.pauses[start] = seconds(previous, first), seconds(first, last)
                self._free += first, last
            elif type(event) is _Wait:
                totals, first, last = event
                if is_ready and self._clock.is_ready(first):
                    earlier = 0.0 if isnan(totals[-1]) else totals[-1]
                    totals[-1] = earlier + self._clock.seconds(first, last)
                self._free += first, last
            return
        self.seconds.append(self._clock.seconds(previous, event) if is_known else nan)
        self.was_reached.append(is_ready)
        self._previous = event if is_ready else None
        if previous is not None:
            self._free.append(previous)
        if event is not None and not is_ready:  # a ready event is still the next interval's start
            self._free.append(event)
