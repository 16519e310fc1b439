"""The timer that every implementation is measured with. It needs no framework."""

import time
from collections.abc import Callable
from statistics import median

_BATCH_SECONDS = 1e-4
_TOTAL_SECONDS = 0.06
_MIN_BATCHES = 7


def median_microseconds(call: Callable[[], object], slowest: Callable[[float], float]) -> float:
    """Return a call's median time on the slowest rank. Short calls are timed in batches of 0.1 ms.

    Args:
        call: The work to time, which every rank runs.
        slowest: A collective that returns the largest of the ranks' numbers.
    """

    def seconds_each(count: int) -> float:
        slowest(0)  # This acts as a barrier.
        start = time.perf_counter()
        for _ in range(count):
            call()
        return slowest((time.perf_counter() - start) / count)

    # A few first calls warm up, and estimate the size of a batch.
    seconds = min(seconds_each(2) for _ in range(3))
    count = max(1, int(_BATCH_SECONDS / seconds))
    batches = max(_MIN_BATCHES, int(_TOTAL_SECONDS / (count * seconds)))
    return median(seconds_each(count) for _ in range(batches)) * 1e6
