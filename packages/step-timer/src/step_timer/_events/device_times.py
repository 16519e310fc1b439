"""The device time of each recorded event, which is read only after the device has reached it."""

from collections import deque
from math import nan
from typing import Any

from step_timer._events.clocks import Clock

MAX_IN_FLIGHT = 4096
"""If the device falls further behind, the oldest events are left unmeasured."""


class DeviceTimes:
    """A queue of device events in flight, and a pool of those that can be recorded again."""

    def __init__(self, clock: Clock, earlier_events: int) -> None:
        self._clock = clock
        self._in_flight: deque[Any] = deque()
        self._free: list[Any] = []
        self._previous: Any = None
        self.seconds: list[float] = [nan] * earlier_events
        """Each resolved event's interval, or NaN. The buffer removes the ones it has written."""
        self.was_reached: list[bool] = [False] * earlier_events

    def record(self) -> None:
        event = None
        if self._clock.is_usable():
            event = self._free.pop() if self._free else self._clock.event()
            self._clock.record(event)
        self._in_flight.append(event)
        if len(self._in_flight) > MAX_IN_FLIGHT:
            self.poll()
        if len(self._in_flight) > MAX_IN_FLIGHT:
            self._advance(is_ready=False)

    def poll(self) -> None:
        if self._clock.is_usable():
            queue, is_ready = self._in_flight, self._clock.is_ready
            while queue and (queue[0] is None or is_ready(queue[0])):
                self._advance(is_ready=queue[0] is not None)

    def abandon_pending(self) -> None:
        while self._in_flight:
            self._advance(is_ready=False)

    def _advance(self, *, is_ready: bool) -> None:
        event, previous = self._in_flight.popleft(), self._previous
        is_known = is_ready and previous is not None
        self.seconds.append(self._clock.seconds(previous, event) if is_known else nan)
        self.was_reached.append(is_ready)
        self._previous = event if is_ready else None
        if previous is not None:
            self._free.append(previous)
        if event is not None and not is_ready:  # a ready event is still the next interval's start
            self._free.append(event)
