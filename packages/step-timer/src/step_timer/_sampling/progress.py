"""Decides when a process has stopped, from its timed calls and its stack."""

from collections import deque

from step_timer._events import stack as flags
from step_timer._events.stack import Stack

_USUAL_STEPS = 3
"""A stop also lasts this many times as long as a usual step."""
_BUSY_MULTIPLE, _BUSY_STARTUP_MULTIPLE = 6, 30
"""A process whose stack keeps moving gets this many times as long, in training and before it."""
_MAX_TICK_SECONDS = 1.0
"""A longer gap between samples may be a suspension, such as by Ctrl-Z, which is no stop."""
_RECENT_STEPS = 9


class Progress:
    def __init__(self, hang_after: float) -> None:
        self.hang_after = hang_after
        self._pulse: object = None
        self._place: object = None
        self._quiet = self._still = self._in_step = 0.0
        self._steps = 0
        self._step_seconds: deque[float] = deque(maxlen=_RECENT_STEPS)

    def observe(self, seconds: float, pulse: object, steps: int, stack: Stack) -> float | None:
        """Take a sample into account, and return for how long the process has stopped, if it has.

        `pulse` changes whenever the program makes a timed call.
        """
        seconds = min(seconds, _MAX_TICK_SECONDS)
        self._in_step += seconds
        if steps != self._steps:
            if self._steps:
                self._step_seconds.append(self._in_step / abs(steps - self._steps))
            self._steps, self._in_step = steps, 0.0
        if pulse != self._pulse or flags.IDLE in stack.flags:
            self._pulse, self._quiet, self._still = pulse, 0.0, 0.0
            return None
        place: object = stack.frames and (stack.frames[0].file, stack.frames[0].function)
        if not steps and stack.frames and stack.frames[0].function in ("<module>", "main"):
            place = stack.frames[0]  # a script's start-up is one long function
        # Imports are slow on a busy machine, and a launcher waits for its children to start.
        is_expected = not steps and not {flags.IMPORT, flags.BLOCKED}.isdisjoint(stack.flags)
        is_still = place == self._place and not (is_expected or flags.COMPILE in stack.flags)
        self._place, self._still = place, self._still + seconds if is_still else 0.0
        self._quiet += seconds
        recent = sorted(self._step_seconds)
        limit = max(self.hang_after, _USUAL_STEPS * recent[len(recent) // 2] if recent else 0)
        if self._quiet >= limit * (_BUSY_MULTIPLE if steps else _BUSY_STARTUP_MULTIPLE):
            return self._quiet
        return self._still if self._still >= limit else None
