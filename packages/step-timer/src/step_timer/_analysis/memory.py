"""Summarizes the readings of a rank's memory, and finds steady growth in them."""

from typing import NamedTuple

import numpy as np

from step_timer._analysis.logs import Array

_MAX_POINTS = 120
_SETTLING_SHARE, _SETTLING_STEPS = 0.1, 2
"""Caches and optimizer state fill in the first steps."""
_BLOCKS, _MIN_READINGS = 4, 8
_MIN_BYTES, _MIN_SHARE = 64e6, 0.05
"""Growth is at least this much, and this share of the memory at its start."""
_MIN_SHARE_OF_MEAN_RISE = 0.3
"""It is steady if each block of steps rises by this share of the mean rise."""


class Memory(NamedTuple):
    steps: Array
    sizes: Array
    """A few readings, for a chart."""
    peak: float
    growth: float | None
    """The bytes a step, if the memory grows steadily."""


def summarize(steps: Array, sizes: Array) -> Memory:
    shown = np.unique(np.linspace(0, len(steps) - 1, _MAX_POINTS).astype(int))
    return Memory(steps[shown], sizes[shown], float(sizes.max()), growth(steps, sizes))


def growth(steps: Array, sizes: Array) -> float | None:
    """Compare the blocks' lowest readings, since a reading may include a step's activations."""
    is_settled = steps > max(_SETTLING_SHARE * steps.max(), _SETTLING_STEPS)
    steps, sizes = steps[is_settled], sizes[is_settled]
    if len(np.unique(steps)) < _MIN_READINGS:
        return None
    blocks = np.array_split(np.arange(len(steps)), _BLOCKS)
    lowest = [block[sizes[block].argmin()] for block in blocks]
    rises, spans = np.diff(sizes[lowest]), np.diff(steps[lowest])
    if spans.min() <= 0 or rises.sum() <= 0:
        return None
    rate = float(rises.sum() / spans.sum())
    is_steady = (rises / spans).min() > _MIN_SHARE_OF_MEAN_RISE * rate
    is_large = rate * np.ptp(steps) > max(_MIN_BYTES, _MIN_SHARE * sizes[lowest[0]])
    return rate if is_steady and is_large else None
