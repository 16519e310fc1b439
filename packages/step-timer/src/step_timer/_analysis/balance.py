"""Splits the time in collectives into moving data and waiting for a slower rank.

The last rank to reach a collective waits for nobody. So in each step, the least time that any rank
spends in collectives is the cost of moving data, and the rest of each rank's time is waiting. This
needs no agreement between the hosts' clocks.
"""

import numpy as np

from step_timer._analysis.logs import Array


class Balance:
    """Series by step, over the ranks whose collectives were timed. Work excludes collectives."""

    def __init__(self, length: int) -> None:
        self.ranks = 0
        self.reporting = np.zeros(length)
        self.least_wait, self.total_wait = np.full(length, np.inf), np.zeros(length)
        self.most_work, self.total_work = np.zeros(length), np.zeros(length)
        self.slowest = np.zeros(length, np.intp)
        """The index in the job of the rank with the most work."""
        self.slowest_size, self.total_size = np.zeros(length), np.zeros(length)
        """The size of that rank's batch, and of all of them."""

    def add(self, index: int, work: Array, waits: Array, sizes: Array, is_kept: Array) -> None:
        window = slice(len(work))
        self.ranks += 1
        self.reporting[window] += is_kept
        np.minimum(self.least_wait[window], waits, out=self.least_wait[window], where=is_kept)
        self.total_wait[window] += np.where(is_kept, waits, 0)
        self.total_work[window] += np.where(is_kept, work, 0)
        self.total_size[window] += np.where(is_kept, sizes, 0)
        is_slowest = is_kept & (work > self.most_work[window])
        np.copyto(self.most_work[window], work, where=is_slowest)
        np.copyto(self.slowest_size[window], sizes, where=is_slowest)
        self.slowest[window][is_slowest] = index

    def complete(self, steps: Array) -> Array:
        """Return those of the steps that at least two ranks, and all that are timed, recorded."""
        return np.asarray(steps[self.reporting[steps] >= max(self.ranks, 2)])

    def transfer(self, steps: Array) -> Array:
        return np.asarray(self.least_wait[steps])

    def waiting(self, steps: Array) -> Array:
        return np.asarray(self.total_wait[steps] / self.ranks - self.least_wait[steps])

    def lead(self, steps: Array) -> Array:
        """Return how much longer the slowest rank worked than the mean of the others."""
        others = (self.total_work[steps] - self.most_work[steps]) / max(self.ranks - 1, 1)
        return np.asarray(self.most_work[steps] - others)
