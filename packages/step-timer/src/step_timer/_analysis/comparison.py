"""Whether one run's steps are slower than another's, beyond the noise."""

import math
from typing import Any

import numpy as np

from step_timer._analysis.job import Job
from step_timer._analysis.logs import Array
from step_timer._errors import LogError
from step_timer._events import names as phase

_BLOCKS = 10
_T_QUANTILE = 2.262  # two-sided 95%, with _BLOCKS - 1 degrees of freedom


def compare(before: Job, after: Job, limit: float | None) -> dict[str, Any]:
    """By the mean step after warm-up, with all that happens between steps."""
    old, new = _steps(before), _steps(after)
    (old_mean, old_error), (new_mean, new_error) = (_estimate(sum(x.values())) for x in (old, new))
    ratio = new_mean / old_mean
    margin = _T_QUANTILE * math.hypot(new_error, ratio * old_error) / old_mean
    change, low, high = ratio - 1, ratio - 1 - margin, ratio - 1 + margin
    verdict = None
    if limit is not None:
        verdict = "fail" if low > limit else "pass" if high <= limit else "inconclusive"
    return {
        "before_ms": 1e3 * old_mean,
        "after_ms": 1e3 * new_mean,
        "change": change,
        "interval": [low, high],
        "limit": limit,
        "verdict": verdict,
        "phases": {
            name: [1e3 * float(side[name].mean()) if name in side else None for side in (old, new)]
            for name in old | new
        },
        "warnings": _mismatches(before, after),
    }


def _steps(job: Job) -> dict[str, Array]:
    steady = job.steady
    columns = {name: column[steady] for name, column in job.training().items()}
    if len(steady) < _BLOCKS or not any(column.any() for column in columns.values()):
        raise LogError(
            f"{job.run.folder} has {len(steady)} steps after warm-up, and it takes {_BLOCKS} to "
            "judge the noise. Run for longer."
        )
    if phase.COMPILE in columns:  # the second step's is a part of the first compilation
        columns[phase.COMPILE] = columns[phase.COMPILE] * (steady > 1)
    return columns


def _estimate(series: Any) -> tuple[float, float]:
    """The mean and its standard error. Neighbouring steps are alike, so that is taken on blocks."""
    means = [block.mean() for block in np.array_split(series, _BLOCKS)]
    return float(series.mean()), float(np.std(means, ddof=1)) / math.sqrt(_BLOCKS)


def _mismatches(before: Job, after: Job) -> list[str]:
    warnings = []
    if len(before.ranks) != len(after.ranks):
        warnings.append(f"The runs have {len(before.ranks)} and {len(after.ranks)} ranks.")
    old, new = (float(job.batch_sizes[job.steady].mean()) for job in (before, after))
    if old and new and not math.isclose(old, new, rel_tol=0.05):
        warnings.append(
            f"The second run's batches are {new / old:.2f} times the size of the first's."
        )
    return warnings
