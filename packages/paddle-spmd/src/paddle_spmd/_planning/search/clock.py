"""The search's deadline, and its reports of progress."""

from collections.abc import Callable
from time import monotonic

ADVICE = "Raise time_limit, or pin some shardings."
_REPORT_SECONDS = 2.0


class Clock:
    def __init__(self, seconds: float | None, progress: Callable[[str], None] | None) -> None:
        self._start = self._reported = monotonic()
        self._deadline = self._start + (float("inf") if seconds is None else seconds)
        self._progress, self._stage = progress, ""

    @property
    def remaining(self) -> float:
        return self._deadline - monotonic()

    def begin(self, stage: str) -> None:
        if stage != self._stage:
            self._stage = stage
            self._say(stage)

    def report(self, detail: str = "") -> None:
        """Show that the stage goes on, at most once in a while."""
        if monotonic() - self._reported >= _REPORT_SECONDS:
            self._say(f"{self._stage} ({detail}{monotonic() - self._start:.0f} s)")

    def check(self, detail: str = "") -> None:
        if self.remaining <= 0:
            raise TimeoutError(f"the time ran out while {self._stage.lower()}. {ADVICE}")
        self.report(detail)

    def _say(self, text: str) -> None:
        self._reported = monotonic()
        if self._progress:
            self._progress(text)
