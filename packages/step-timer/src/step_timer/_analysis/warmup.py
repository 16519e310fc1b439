"""Separates the slow first steps from the steady ones."""

import numpy as np

from step_timer._analysis.logs import Array
from step_timer._events import names as phase

OUTSIDE_STEPS = (
    *(phase.STARTUP, phase.SHUTDOWN, phase.UNRECORDED),
    *(phase.IDLE, phase.HANG, phase.EARLIER_ATTEMPTS),
)
OUTSIDE_TRAINING = (*OUTSIDE_STEPS, phase.WARMUP)
OCCASIONAL = (phase.COMPILE, phase.EVALUATION, phase.GENERATION, phase.CHECKPOINT)
"""These are not part of a steady step. Garbage collection is, since the work causes it."""

_MAX_WARMUP_STEPS = 20
_BASELINE_STEPS = 200
"""The usual step time is the median of this many steps at the start."""


def is_steady(name: str) -> bool:
    return name not in (*OUTSIDE_TRAINING, *OCCASIONAL)


def step_seconds(columns: dict[str, Array], steps: int) -> Array:
    return sum((c[:steps] for name, c in columns.items() if is_steady(name)), np.zeros(steps))


def split_off(columns: dict[str, Array], steps: int) -> int:
    """Move the warm-up steps' excess time to the phase `warmup`, and return their number.

    The first step is warm-up, and so are those after it that take over twice the usual time.
    """
    if steps < 2:
        return 0
    usual = slice(1, min(steps, _BASELINE_STEPS))
    seconds = step_seconds(columns, usual.stop)
    is_slow = seconds[1 : min(_MAX_WARMUP_STEPS, steps // 2)] > 2 * np.median(seconds[usual])
    leading_slow_steps = int(np.argmin(np.append(is_slow, False)))
    count = 1 + leading_slow_steps
    extra = np.zeros(steps + 1)
    for name, column in columns.items():
        if is_steady(name):
            excess = np.maximum(column[:count] - np.median(column[count : usual.stop]), 0)
            column[:count] -= excess
            extra[:count] += excess
    columns[phase.WARMUP] = columns.get(phase.WARMUP, 0) + extra
    return count
