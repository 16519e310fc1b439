"""Finds stalls and gradual slow-down in a series of step times."""

from typing import NamedTuple

import numpy as np

from step_timer._analysis.logs import Array

_MAX_BLOCKS, _MIN_BLOCK_STEPS = 20, 5

_MIN_STALL_SECONDS = 0.01
_STALL_SHARE_OF_TYPICAL = 0.3
"""Outliers below this share of the typical one would only hide the stalls' period."""

_SAME_GAP_SHARE = 0.6
"""Events recur every N steps if more than this share of their gaps are N."""
_SAME_WAIT_SHARE, _WAIT_TOLERANCE = 0.7, 0.1
"""Events recur every T seconds if more than this share of their gaps are this close to T."""

_MIN_DRIFT_BLOCKS = 8
_MIN_TREND = 0.4
"""The least Kendall's tau of the blocks' medians against time."""


class Stalls(NamedTuple):
    steps: Array
    """The step at which each stall begins."""
    excess: Array
    """For each step of the series, its seconds beyond the usual in a stall, and otherwise zero."""
    period: str | None


class Drift(NamedTuple):
    before: float
    after: float
    seconds: float


def _block_medians(series: Array) -> tuple[Array, Array]:
    """Return the centre and the median of each block of steps."""
    count = min(_MAX_BLOCKS, max(len(series) // _MIN_BLOCK_STEPS, 1))
    blocks = np.array_split(np.arange(len(series)), count)
    return np.array([b.mean() for b in blocks]), np.array([np.median(series[b]) for b in blocks])


def stalls(series: Array) -> Stalls | None:
    """Find the steps that take more than twice as long as those around them."""
    usual = np.interp(np.arange(len(series)), *_block_medians(series))
    excess = series - usual
    outliers = np.sort(excess[excess > np.maximum(usual, _MIN_STALL_SECONDS)])
    if not len(outliers):
        return None
    # The typical outlier is the median by time, so that many small ones do not outweigh it.
    typical = outliers[np.searchsorted(np.cumsum(outliers), outliers.sum() / 2)]
    is_stalled = excess >= max(_STALL_SHARE_OF_TYPICAL * typical, outliers[0])
    begins = np.flatnonzero(is_stalled & ~np.append(False, is_stalled[:-1]))
    return Stalls(begins, np.where(is_stalled, excess, 0.0), period(begins, np.cumsum(series)))


def period(steps: Array, clock: Array) -> str | None:
    """Describe how often an event recurs, if it is regular in steps or in time."""
    if len(steps) < 3:
        return None
    gaps, waits = np.diff(steps), np.diff(clock[steps])
    gap, wait = int(np.median(gaps)), np.median(waits)
    if np.mean(gaps == gap) > _SAME_GAP_SHARE:
        return "in every step" if gap == 1 else f"every {gap} steps"
    if len(steps) > 3 and np.mean(abs(waits / wait - 1) < _WAIT_TOLERANCE) > _SAME_WAIT_SHARE:
        return f"every {wait:.3g} s"
    return None


def drift(series: Array) -> Drift | None:
    """Find a lasting rise in the step time."""
    places, medians = _block_medians(series)
    if len(medians) < _MIN_DRIFT_BLOCKS:
        return None
    quarter = len(medians) // 4
    rises = np.sign(medians[None, :] - medians[:, None])[np.triu_indices(len(medians), 1)]
    early, late = medians[:quarter], medians[-quarter:]
    if rises.mean() < _MIN_TREND or late.min() <= early.max():
        return None
    if late.mean() < _min_drift_ratio(series.sum()) * early.mean():
        return None
    slope = max(float(np.median(np.diff(early) / np.diff(places[:quarter]))), 0)
    before = max(float(np.median(early - slope * places[:quarter])), 0)
    return Drift(before, float(medians[-1]), float((series - before).sum()))


def _min_drift_ratio(run_seconds: float) -> float:
    """A machine's speed wanders, so a short run must nearly double, and a long one gain 10%."""
    return 1.1 + 6 / (7 + run_seconds)
