"""The one timer for every peer. It needs no framework."""

import time
from collections.abc import Callable
from statistics import median

_BATCH_SECONDS, _TOTAL_SECONDS, _MIN_BATCHES = 1e-4, 0.06, 7


def median_microseconds(call: Callable[[], object], slowest: Callable[[float], float]) -> float:
    """A call's median time, on all ranks together. Short calls are timed in batches of 0.1 ms.

    Args:
        slowest: A collective that gives the largest of the ranks' numbers.
    """

    def seconds_each(count: int) -> float:
        slowest(0)  # a common start
        start = time.perf_counter()
        for _ in range(count):
            call()
        return slowest((time.perf_counter() - start) / count)

    seconds = min(seconds_each(2) for _ in range(3))
    count = max(1, int(_BATCH_SECONDS / seconds))
    batches = max(_MIN_BATCHES, int(_TOTAL_SECONDS / (count * seconds)))
    return median(seconds_each(count) for _ in range(batches)) * 1e6
