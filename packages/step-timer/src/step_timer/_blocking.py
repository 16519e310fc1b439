"""The timer that waits for the device at each mark."""

import time

from step_timer._devices import synchronize
from step_timer._phases import break_down

_MARKS = ("start", "fetch", "fwd", "bwd", "opt")


class StepTimer:
    """Times the phases of one training step, waiting for the accelerator at each mark.

    The waits stop the host from running ahead of the device, which slows the step a little.
    Enable the timer on the steps that you log; disabled, it neither waits nor reads the clock.
    """

    def __init__(self, enabled: bool = False) -> None:
        self.enabled = enabled
        self._marks: dict[str, float] = {}

    def reset(self, enabled: bool) -> None:
        """Forget the marks, and choose whether the next step is timed."""
        self.enabled = enabled
        self._marks.clear()

    def now(self) -> float | None:
        """Wait for the accelerator and read the clock, in seconds. None when disabled."""
        if not self.enabled:
            return None
        synchronize()
        return time.perf_counter()

    def mark(self, name: str) -> None:
        """Record `now()` under `name`."""
        if (seconds := self.now()) is not None:
            self._marks[name] = seconds

    def mark_value(self, name: str, seconds: float | None) -> None:
        """Record an earlier reading of `now()` or `time.perf_counter()`. None makes no mark."""
        if self.enabled and seconds is not None:
            self._marks[name] = seconds

    def profile(self, num_tokens: float) -> dict[str, float] | None:
        """Break the step down by its marks start, fetch, fwd, bwd and opt. None when disabled.

        Returns:
            `fetch_ms`, `fwd_ms`, `bwd_ms`, `opt_ms`, `step_ms`, `tokens_per_s` and `fetch_frac`.
            The last two are 0.0 for a step of no length.

        Raises:
            MissingMarkError: One of the five marks was not made.
        """
        if not self.enabled:
            return None
        seconds, phases = break_down(self._marks, _MARKS)
        result = {f"{name}_ms": length * 1000 for name, length in phases.items()}
        result["step_ms"] = seconds * 1000
        result["tokens_per_s"] = num_tokens / seconds if seconds > 0 else 0.0
        result["fetch_frac"] = result["fetch_ms"] / result["step_ms"] if seconds > 0 else 0.0
        return result
