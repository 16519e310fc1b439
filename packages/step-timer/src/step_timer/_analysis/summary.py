"""Builds the report that `--json` prints."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np

from step_timer._analysis import findings, warmup
from step_timer._analysis.job import Job
from step_timer._analysis.logs import Array, Log
from step_timer._analysis.metrics import PERCENTILES
from step_timer._events import log_format
from step_timer._events import names as phase
from step_timer._events.flops import Flops

VERSION = 1
_MAX_LISTED_RANKS = 8


def summarize(job: Job, flops: Flops | None = None) -> dict[str, Any]:
    ranks, first = job.ranks, job.ranks[0].log
    wall, steady = fmean(rank.wall for rank in ranks), job.steady
    missing = sorted(set(range(first.world_size or 0)) - {rank.log.rank or 0 for rank in ranks})
    rates = {name: _rates(job, name, wall) for name in ("steps", *log_format.COUNTS)}
    usage = _usage(job, (flops or Flops()).with_defaults(first.flops))
    steps = warmup.step_seconds(job.training(), job.length)
    device_steps = warmup.step_seconds(job.training(on_device=True), job.length)
    return {
        "version": VERSION,
        "steps": min(rank.steps for rank in ranks),
        "warmup_steps": max(rank.warmup_steps for rank in ranks),
        "wall_s": wall,
        "ranks": len(ranks),
        "world_size": first.world_size,
        "missing_ranks": missing,
        "finished": all(rank.log.is_closed for rank in ranks),
        "findings": findings.find(job, wall),
        "phases": dict(_phases(job, wall)),
        "step_ms": _distribution(steps[steady]),
        "device_step_ms": _distribution(device_steps[job.steady_on_device]),
        "rates": rates,
        **usage,
        "warnings": [*job.warnings, *_warnings(job, missing, usage["mfu"])],
    }


def _phases(job: Job, wall: float) -> Iterator[tuple[str, dict[str, Any] | None]]:
    """Yield each phase's mean over the ranks. A standard phase that was not measured is None."""
    occurring = [name for rank in job.ranks for name in rank.host]
    measured = {name for rank in job.ranks for name in rank.log.measured}
    own = [name for name in occurring if name not in phase.STANDARD]
    split = phase.STANDARD.index(phase.EVALUATION)
    devices, steady = [rank.effective_seconds for rank in job.ranks if rank.has_device], job.steady
    steady_on_device = job.steady_on_device
    for name in dict.fromkeys([*phase.STANDARD[:split], *own, *phase.STANDARD[split:]]):
        if name not in measured and name not in occurring:
            yield name, None
            continue
        seconds = fmean(rank.host.get(name, 0.0) for rank in job.ranks)
        is_in_steps = warmup.is_steady(name) and name in job.names
        has_device = devices and name not in (phase.STARTUP, phase.UNRECORDED)
        device_steps = job.mean(name, on_device=True)[steady_on_device]
        yield (
            name,
            {
                "seconds": seconds,
                "share": seconds / wall if wall else None,
                "device_seconds": fmean(d.get(name, 0.0) for d in devices) if has_device else None,
                "step_ms": _distribution(job.mean(name)[steady]) if is_in_steps else None,
                "device_step_ms": _distribution(device_steps) if is_in_steps else None,
            },
        )


def _distribution(seconds: Array) -> dict[str, float] | None:
    if not len(seconds):
        return None
    points = zip(PERCENTILES, np.percentile(seconds, PERCENTILES), strict=True)
    figures = {"mean": seconds.mean(), **{f"p{p}": value for p, value in points}}
    return {name: 1e3 * float(value) for name, value in (figures | {"max": seconds.max()}).items()}


def _rates(job: Job, name: str, wall: float) -> dict[str, float | None] | None:
    """Steps are averaged over the ranks, and the other counts are summed."""
    totals = [rank.counts[name] for rank in job.ranks if name in rank.counts]
    steady = [value for rank in job.ranks if (value := rank.steady_rates.get(name)) is not None]
    if not totals:
        return None
    combine = fmean if name == "steps" else sum
    return {
        "total": combine(totals),
        "steady_per_s": combine(steady) if steady else None,
        "end_to_end_per_s": combine(totals) / wall if wall else None,
    }


def _usage(job: Job, flops: Flops) -> dict[str, float | None]:
    speeds = [flops.per_second(rank.steady_rates) for rank in job.ranks]
    speed = fmean(filter(None, speeds)) if any(speeds) else None
    return {"flops_per_s": speed, "mfu": speed / flops.peak if speed and flops.peak else None}


def _warnings(job: Job, missing: list[int], mfu: float | None) -> Iterator[str]:
    if missing:
        yield f"There is no log of rank {_listed(missing)}, so the figures are the other ranks'."
    if unfinished := [rank.log for rank in job.ranks if not rank.log.is_closed]:
        yield (
            f"The log of {_who(unfinished)} has no end: it is still running, was killed, or could "
            "not write."
        )
    if untimed := [rank.log for rank in job.ranks if rank.misses_device]:
        yield (
            f"Most of the log of {_who(untimed)} has no device time, as when a process uses "
            "several GPUs. The host's time stands in: a phase includes its waits for the device, "
            "and a finding may be hidden behind the device's work."
        )
    least = min(job.ranks, key=lambda rank: rank.steps)
    most = max(job.ranks, key=lambda rank: rank.steps)
    if least.steps != most.steps:
        ends = (f"{rank.log.label} at {rank.steps:,}" for rank in (least, most))
        yield f"The logs stop at different steps: {', '.join(ends)}."
    if mfu and mfu > 1:
        yield (
            f"An MFU of {mfu:.0%} is impossible. Give the FLOPs of one rank, and the peak of one "
            "device at the precision in use."
        )


def _who(logs: list[Log]) -> str:
    numbers = [log.rank for log in logs if log.rank is not None]
    return f"rank {_listed(numbers)}" if numbers else "the process"


def _listed(numbers: list[int]) -> str:
    shown = ", ".join(map(str, numbers[:_MAX_LISTED_RANKS]))
    hidden = len(numbers) - _MAX_LISTED_RANKS
    return f"{shown} and {hidden:,} more" if hidden > 0 else shown
