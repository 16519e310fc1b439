"""Finds what cost a run time, and how much. A share is of the training time after warm-up."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from step_timer._analysis import advice, patterns, stragglers
from step_timer._analysis.job import Job
from step_timer._analysis.logs import Array
from step_timer._events import names as phase

_MIN_SECONDS, _MIN_SHARE = 0.5, 0.05
"""Every finding costs at least this much. Some kinds need a larger share."""
_SOLE_RANK_SHARE = 0.8
"""A finding names a rank that has this share of the phase's time on all ranks."""
_MAX_LISTED_RANKS = 8

_INPUT_SHARE = 0.1
_LONG_WAIT_MEDIANS, _LONG_WAIT_SECONDS = 10, 0.02
"""A long wait for data exceeds both this many times the median wait and this time."""
_BURSTY_SHARE = 0.6
"""Input is bursty if the long waits are this share of all waiting."""
_BURST_SHARE_OF_P90 = 0.3
"""A step is a burst if it waits for this share of the long waits' 90th percentile."""
_COLLATE_SECONDS = 2e-3
"""Collating a batch alone can take this long, which is a large share of a tiny step."""
_COLLATE_ONLY_SHARE, _COLLATE_ONLY_SECONDS = 0.3, 5
"""Waits that collating can explain are a finding only if they total this much."""

_INTERRUPTIONS = {
    phase.CHECKPOINT: ("Saving a checkpoint", _MIN_SHARE),
    phase.EVALUATION: ("Evaluation", 0.1),
    phase.GC: ("Garbage collection", _MIN_SHARE),
    phase.COMPILE: ("Compiling again", _MIN_SHARE),
}
"""By phase, the subject of the finding's summary, and the share that the phase must cost."""
_SHARE_WITH_FINAL = 0.25
"""An interruption may instead reach this share together with its time after the last step."""
_OCCURRENCE_SHARE_OF_MAX = 0.05
"""A step counts as one occurrence of an interruption if it has this share of the longest one."""

_MIN_PATTERN_STEPS = 10
_IRREGULAR_STALL_SHARE = 0.1
_SEVERE_STALL_MEDIANS, _SEVERE_STALL_SECONDS = 10, 1
"""Stalls with no period count only if one exceeds both this many median steps and this time."""
_SAME_THROUGHPUT_RATIO = 0.95
"""Steps have not slowed down if their throughput stays above this ratio."""
_UNEXPLAINED_SHARE, _UNEXPLAINED_STEP_SECONDS = 0.3, 0.01


@dataclass(kw_only=True)
class _Finding:
    kind: str
    seconds: float
    phase: str
    summary: str
    advice: str
    rank: int | None = None
    details: dict[str, Any] = field(default_factory=dict)


def find(job: Job, wall: float) -> list[dict[str, Any]]:
    """Return the report's findings, largest first."""
    if not len(job.steady):
        return []
    analysis = _Analysis(job)
    found = list(analysis.stragglers())
    has_slow_loader = any(phase.FETCH in finding.details["phases"] for finding in found)
    found += analysis.input(has_straggling_loader=has_slow_loader)
    found += analysis.interruptions()
    found += analysis.patterns()
    return [
        asdict(finding) | {"share": finding.seconds / wall if wall else 0.0}
        for finding in sorted(found, key=lambda finding: -finding.seconds)
    ]


class _Analysis:
    def __init__(self, job: Job) -> None:
        self._job, self._steady = job, job.steady
        step_seconds = sum(job.training().values(), np.zeros(job.length + 1))
        self._clock = np.cumsum(step_seconds)
        self._training = float(step_seconds[self._steady].sum())

    def _is_significant(self, seconds: float, share: float = _MIN_SHARE) -> bool:
        return seconds >= max(_MIN_SECONDS, share * self._training)

    def _seconds_by_rank(self, name: str) -> list[float]:
        return [rank.effective_seconds.get(name, 0.0) for rank in self._job.ranks]

    def _sole_rank(self, name: str) -> int | None:
        """Return the one rank of several that has nearly all of a phase's time, if any."""
        totals = self._seconds_by_rank(name)
        is_alone = len(totals) > 1 and max(totals) > _SOLE_RANK_SHARE * sum(totals)
        return self._job.ranks[int(np.argmax(totals))].log.rank if is_alone else None

    def stragglers(self) -> Iterator[_Finding]:
        """Yield one finding for each phase with a straggler, about the worst rank in it."""
        groups = defaultdict(list)
        for slow in stragglers.find(self._job.profiles):
            share = _MIN_SHARE * slow.steps / len(self._steady)
            if self._is_significant(sum(slow.seconds.values()), share):
                groups[_largest(slow.seconds)].append(slow)
        for name, group in groups.items():
            worst, *rest = sorted(group, key=lambda slow: -sum(slow.seconds.values()))
            usual, extra = worst.usual[name] / worst.steps, worst.seconds[name] / worst.steps
            summary = (
                f"Rank {worst.log.rank} on {worst.log.host} takes {_duration(usual + extra)} a "
                f"step in {name}, where the others take {_duration(usual)}, and they wait for it."
            )
            if rest:
                others = ", ".join(str(slow.log.rank) for slow in rest[:_MAX_LISTED_RANKS])
                more = " and more" if len(rest) > _MAX_LISTED_RANKS else ""
                summary += f" Also slow there: rank {others}{more}."
            # The comparison leaves out the first steps. Assume that they were just as slow.
            scale = self._job.common_steps / worst.steps
            phases = {slow_phase: lost * scale for slow_phase, lost in worst.seconds.items()}
            yield _Finding(
                kind="straggler",
                seconds=sum(phases.values()),
                phase=name,
                summary=summary,
                advice=advice.straggler(name),
                rank=worst.log.rank,
                details={"ranks": sorted(slow.log.rank or 0 for slow in group), "phases": phases},
            )

    def input(self, *, has_straggling_loader: bool) -> Iterator[_Finding]:
        if (waits := self._job.worst.get(phase.FETCH)) is None:
            return
        seconds, each = float(waits.sum()), waits[self._steady]
        if has_straggling_loader:  # the straggler's finding has the excess over the median rank
            totals = sorted(self._seconds_by_rank(phase.FETCH))
            seconds = totals[(len(totals) - 1) // 2]
        long_waits = each[each > max(_LONG_WAIT_MEDIANS * np.median(each), _LONG_WAIT_SECONDS)]
        is_bursty = long_waits.sum() > _BURSTY_SHARE * each.sum()
        if is_bursty or seconds >= _COLLATE_SECONDS * self._job.length:
            is_finding = self._is_significant(seconds, _INPUT_SHARE)
        else:
            is_long = seconds >= _COLLATE_ONLY_SECONDS
            is_finding = is_long and self._is_significant(seconds, _COLLATE_ONLY_SHARE)
        if not is_finding:
            return
        summary = f"Training waits {_duration(seconds / self._job.length)} a step for data"
        if is_bursty:
            bursts = self._steady[each > _BURST_SHARE_OF_P90 * np.percentile(long_waits, 90)]
            summary += f", in bursts {patterns.period(bursts, self._clock) or 'at odd times'}"
        yield _Finding(
            kind="input",
            seconds=seconds,
            phase=phase.FETCH,
            summary=f"{summary}.",
            advice=advice.INPUT_BURSTS if is_bursty else advice.INPUT,
            rank=self._sole_rank(phase.FETCH),
        )

    def interruptions(self) -> Iterator[_Finding]:
        for name, (subject, share) in _INTERRUPTIONS.items():
            if (series := self._job.worst.get(name)) is None:
                continue
            first_step = 1
            if name == phase.COMPILE:  # a healthy program compiles in its first step or two
                series, first_step = np.append(0, series[1:]), 2
            during, final = float(series[first_step:-1].sum()), series[-1]
            counts_with_final = during and self._is_significant(during + final, _SHARE_WITH_FINAL)
            if not (self._is_significant(during, share) or counts_with_final):
                continue
            steps = np.flatnonzero(series > _OCCURRENCE_SHARE_OF_MAX * series.max())
            times = "once" if len(steps) == 1 else f"at a time, {len(steps):,} times"
            period = patterns.period(steps, self._clock)
            summary = f"{subject} took {_duration(series[steps].mean())} {times}"
            yield _Finding(
                kind=name,
                seconds=float(series.sum()),
                phase=name,
                summary=f"{summary}, {period}." if period else f"{summary}.",
                advice=advice.INTERRUPTIONS[name],
                rank=self._sole_rank(name),
                details={"count": len(steps), "period": period},
            )

    def patterns(self) -> Iterator[_Finding]:
        """Each search subtracts what it explains from `parts`, so that nothing is found twice."""
        job = self._job
        steps = self._steady[np.isfinite(job.work[self._steady])]
        parts = {name: column[steps] for name, column in job.work_by_phase.items()}
        if len(steps) >= _MIN_PATTERN_STEPS and parts:
            yield from self._stalls(parts, steps)
            yield from self._slow_down(parts, job.batch_sizes[steps])
            yield from self._unexplained(parts)

    def _stalls(self, parts: dict[str, Array], steps: Array) -> Iterator[_Finding]:
        series = np.sum(list(parts.values()), axis=0)
        if not (stalls := patterns.stalls(series)):
            return
        seconds, count = float(stalls.excess.sum()), len(stalls.steps)
        rises = {name: (c[stalls.excess > 0] - np.median(c)).sum() for name, c in parts.items()}
        name = _largest(rises)
        parts[name] = parts[name] - stalls.excess
        if stalls.period:
            is_finding = self._is_significant(seconds)
        else:
            severe = max(_SEVERE_STALL_SECONDS, _SEVERE_STALL_MEDIANS * np.median(series))
            is_severe = stalls.excess.max() > severe
            is_finding = is_severe and self._is_significant(seconds, _IRREGULAR_STALL_SHARE)
        if not is_finding:
            return
        when = f"{count:,} times" if count > 1 else "once"
        if stalls.period:
            when += f", {stalls.period}"
        yield _Finding(
            kind="stall",
            seconds=seconds,
            phase=name,
            summary=(
                f"Training stalled in {name} for {_duration(seconds / count)}, {when}, from step "
                f"{steps[stalls.steps[0]] + 1:,}."
            ),
            advice=advice.PERIODIC_STALL if stalls.period else advice.IRREGULAR_STALL,
            details={"count": count, "period": stalls.period},
        )

    def _slow_down(self, parts: dict[str, Array], sizes: Array) -> Iterator[_Finding]:
        series = np.sum(list(parts.values()), axis=0)
        drift, quarter = patterns.drift(series), len(series) // 4
        if not (drift and self._is_significant(drift.seconds)):
            return
        early, late = slice(quarter), slice(-quarter, None)
        # The throughputs are cross-multiplied, since the sizes are zero if nothing was counted.
        late_throughput = sizes[late].sum() * series[early].sum()
        early_throughput = sizes[early].sum() * series[late].sum()
        if late_throughput > _SAME_THROUGHPUT_RATIO * early_throughput:
            return  # the batches grew as much as the steps
        rises = {name: np.median(c[late]) - np.median(c[early]) for name, c in parts.items()}
        name = _largest(rises)
        parts[name] = parts[name] - drift.seconds / len(series)
        yield _Finding(
            kind="slowdown",
            seconds=drift.seconds,
            phase=name,
            summary=(
                f"Steps slowed from {_duration(drift.before)} to {_duration(drift.after)}, most of "
                f"it in {name}."
            ),
            advice=advice.SLOW_DOWN,
        )

    def _unexplained(self, parts: dict[str, Array]) -> Iterator[_Finding]:
        """Find much time before the model's call, where a hand-written loader would run."""
        if phase.OTHER not in parts or not self._job.profiles:
            return
        if any(rank.misses_device for rank in self._job.ranks):
            return  # that is also where a healthy host waits for its device
        between = min(
            sum(p.seconds.get((name, True), 0) for name in (phase.OTHER, phase.FETCH)) / p.steps
            for p in self._job.profiles
        )
        each = min(between, float(parts[phase.OTHER].mean()))
        seconds = each * self._job.length
        if each > _UNEXPLAINED_STEP_SECONDS and self._is_significant(seconds, _UNEXPLAINED_SHARE):
            yield _Finding(
                kind="other",
                seconds=seconds,
                phase=phase.OTHER,
                summary=f"{_duration(each)} of each step passes in no known phase.",
                advice=advice.UNEXPLAINED,
            )


def _largest(seconds_by_phase: dict[str, Any]) -> str:
    return max(seconds_by_phase, key=seconds_by_phase.__getitem__)


def _duration(seconds: float) -> str:
    rounds_to_a_second = seconds >= 0.9995
    return f"{seconds:,.1f} s" if rounds_to_a_second else f"{1e3 * seconds:.3g} ms"
