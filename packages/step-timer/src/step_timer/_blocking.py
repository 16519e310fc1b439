"""`StepTimer`, which waits for the device at each mark and has speculators' interface."""

import sys
import time
from itertools import pairwise

from step_timer import _devices, _private
from step_timer._errors import MissingMarkError

_MARKS = ("start", "fetch", "fwd", "bwd", "opt")


class StepTimer:
    """Times the phases of one training step, and synchronizes the accelerator at each mark.

    Synchronizing stops the host from running ahead of the device, which slows the step a little.
    Enable the timer only on the steps that you log, or use `Recorder`, which never synchronizes.

    Args:
        enabled: Whether to time the first step.

    Attributes:
        enabled: Whether the current step is timed. A disabled timer neither synchronizes nor reads
            the clock.

    Example:
        ```python
        import step_timer

        timer = step_timer.StepTimer()
        for step in range(20):
            timer.reset(enabled=step == 10)
            for name in "start", "fetch", "fwd", "bwd", "opt":
                timer.mark(name)  # after that phase's work
            if profile := timer.profile(num_tokens=1024):
                print(step, profile["step_ms"] >= profile["fwd_ms"])  # 10 True
        ```
    """

    def __init__(self, enabled: bool = False) -> None:
        self.enabled = enabled
        self._marks: dict[str, float] = {}

    def reset(self, enabled: bool) -> None:
        """Forget the previous step's marks.

        Args:
            enabled: Whether to time the next step.
        """
        self.enabled = enabled
        self._marks.clear()

    def now(self) -> float | None:
        """Synchronize the accelerator of each loaded framework, and then read the clock.

        Returns:
            The value of `time.perf_counter()` in seconds, or None if the timer is disabled.
        """
        if not self.enabled:
            return None
        _synchronize()
        return time.perf_counter()

    def mark(self, name: str) -> None:
        """Record `now()` as the end of a phase. A disabled timer does nothing.

        Args:
            name: One of `start`, `fetch`, `fwd`, `bwd` and `opt`. `profile` ignores other names.
        """
        if (seconds := self.now()) is not None:
            self._marks[name] = seconds

    def mark_value(self, name: str, seconds: float | None) -> None:
        """Record an earlier reading of the clock as a mark, without synchronizing.

        Args:
            name: The mark, as for `mark`.
            seconds: A result of `now()` or `time.perf_counter()`. None makes no mark.
        """
        if self.enabled and seconds is not None:
            self._marks[name] = seconds

    def profile(self, num_tokens: float) -> dict[str, float] | None:
        """Break the step down by its marks `start`, `fetch`, `fwd`, `bwd` and `opt`.

        Args:
            num_tokens: The number of tokens that the step processed.

        Returns:
            The keys `fetch_ms`, `fwd_ms`, `bwd_ms`, `opt_ms`, `step_ms`, `tokens_per_s` and
            `fetch_frac`, or None if the timer is disabled. The last two values are 0.0 for a step
            of zero length.

        Raises:
            MissingMarkError: One of the five marks was not made.

        Example:
            ```python
            import step_timer

            timer = step_timer.StepTimer(enabled=True)
            for name, seconds in {"start": 0, "fetch": 1, "fwd": 2, "bwd": 3.5, "opt": 4}.items():
                timer.mark_value(name, seconds)
            profile = timer.profile(num_tokens=1000)
            print(profile["bwd_ms"], profile["tokens_per_s"])  # 1500.0 250.0
            ```
        """
        if not self.enabled:
            return None
        marks = self._marks
        if missing := [name for name in _MARKS if name not in marks]:
            raise MissingMarkError(
                f"this step has no mark {', '.join(map(repr, missing))}: "
                f"call mark({missing[0]!r}) after reset() and before profile()"
            )
        seconds = marks["opt"] - marks["start"]
        result = {
            f"{end}_ms": (marks[end] - marks[start]) * 1000 for start, end in pairwise(_MARKS)
        }
        result["step_ms"] = seconds * 1000
        result["tokens_per_s"] = num_tokens / seconds if seconds > 0 else 0.0
        result["fetch_frac"] = result["fetch_ms"] / result["step_ms"] if seconds > 0 else 0.0
        return result


def _synchronize() -> None:
    """Wait for the devices that each loaded framework uses, or else for its current one."""
    if (torch := sys.modules.get("torch")) is not None:
        # Call before checking: users' tests patch this function on machines with no accelerator.
        try:
            used = _private.cuda_contexts()
            if used is None or used == [torch.cuda.current_device()]:
                torch.accelerator.synchronize()
            else:
                for index in used:
                    torch.accelerator.synchronize(index)
        except Exception:
            if torch.accelerator.is_available():
                raise
    if clock := _devices.paddle_clock():
        if memory := _devices.allocated_bytes(clock):
            for index in (index for index, size in enumerate(memory) if size):
                clock.module.synchronize(str(clock.on(index)))
        else:
            clock.module.synchronize()
