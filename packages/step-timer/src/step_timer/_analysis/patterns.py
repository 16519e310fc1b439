"""Finds stalls and gradual slow-down in a series of step times."""

from typing import NamedTuple

import numpy as np

from step_timer._analysis.logs import Array

_BLOCKS = 20


class Stalls(NamedTuple):
    steps: Array
    """Where each one begins."""
    excess: Array
    """For each step of the series, its seconds beyond the usual if it is in a stall."""
    period: str | None


class Drift(NamedTuple):
    before: float
    after: float
    seconds: float


def _block_medians(series: Array) -> tuple[Array, Array]:
    blocks = np.array_split(np.arange(len(series)), min(_BLOCKS, max(len(series) // 5, 1)))
    return np.array([b.mean() for b in blocks]), np.array([np.median(series[b]) for b in blocks])


def stalls(series: Array) -> Stalls | None:
    """The steps that take more than twice as long as those around them."""
    usual = np.interp(np.arange(len(series)), *_block_medians(series))
    excess = series - usual
    outliers = np.sort(excess[excess > np.maximum(usual, 0.01)])
    if not len(outliers):
        return None
    # Small hiccups would hide the rhythm of the stalls that hold most of the time.
    typical = outliers[np.searchsorted(np.cumsum(outliers), outliers.sum() / 2)]
    is_stalled = excess >= max(0.3 * typical, outliers[0])
    begins = np.flatnonzero(is_stalled & ~np.append(False, is_stalled[:-1]))
    return Stalls(begins, excess * is_stalled, period(begins, np.cumsum(series)))


def period(steps: Array, clock: Array) -> str | None:
    """How often something recurs, in words, if it is regular in steps or in time."""
    if len(steps) < 3:
        return None
    gaps, waits = np.diff(steps), np.diff(clock[steps])
    if np.mean(gaps == (gap := int(np.median(gaps)))) > 0.6:
        return "in every step" if gap == 1 else f"every {gap} steps"
    if len(steps) > 3 and np.mean(abs(waits / np.median(waits) - 1) < 0.1) > 0.7:
        return f"every {np.median(waits):.3g} s"
    return None


def drift(series: Array) -> Drift | None:
    """A lasting rise. A short run must show a steeper one, as a machine's speed wanders."""
    places, medians = _block_medians(series)
    if len(medians) < 8:
        return None
    quarter = len(medians) // 4
    rises = np.sign(medians[None, :] - medians[:, None])[np.triu_indices(len(medians), 1)]
    early, late = medians[:quarter], medians[-quarter:]
    least_ratio = 1.1 + 6 / (7 + series.sum())
    if rises.mean() < 0.4 or late.min() <= early.max() or late.mean() < least_ratio * early.mean():
        return None
    slope = max(float(np.median(np.diff(early) / np.diff(places[:quarter]))), 0)
    before = max(float(np.median(early - slope * places[:quarter])), 0)
    return Drift(before, float(medians[-1]), float((series - before).sum()))
