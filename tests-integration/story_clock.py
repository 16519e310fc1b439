"""The clock of a story's ranks, so that step-timer's findings do not depend on the machine."""

import sys
import time

TICK = 1e-3


class StoryClock:
    """Replaces `time.perf_counter`. Time passes by a tick at each reading, and by `sleep`."""

    def __init__(self):
        assert "step_timer" not in sys.modules, "it has already bound the real clock"
        self._now = 0.0
        time.perf_counter = self._read

    def _read(self):
        self._now += TICK
        return self._now

    def sleep(self, seconds):
        self._now += seconds
