"""What cost a run time, and how much."""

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

_INTERRUPTIONS = {
    phase.CHECKPOINT: ("Saving a checkpoint", _MIN_SHARE),
    phase.EVALUATION: ("Evaluation", 0.1),
    phase.GC: ("Garbage collection", _MIN_SHARE),
    phase.COMPILE: ("Compiling again", _MIN_SHARE),
}


@dataclass
class _Finding:
    kind: str
    seconds: float
    phase: str
    summary: str
    advice: str
    rank: int | None = None
    details: dict[str, Any] = field(default_factory=dict)


def find(job: Job, wall: float) -> list[dict[str, Any]]:
    if not len(job.steady):
        return []
    analysis = _Analysis(job)
    found = list(analysis.stragglers())
    is_one_loader = any(phase.FETCH in finding.details["phases"] for finding in found)
    found += [*analysis.input(is_one_loader), *analysis.interruptions(), *analysis.patterns()]
    return [
        asdict(finding) | {"share": finding.seconds / wall if wall else 0.0}
        for finding in sorted(found, key=lambda finding: -finding.seconds)
    ]


class _Analysis:
    def __init__(self, job: Job) -> None:
        self._job, self._steady = job, job.steady
        whole_steps = sum(job.training().values(), np.zeros(job.length + 1))
        self._clock = np.cumsum(whole_steps)
        self._training = float(whole_steps[self._steady].sum())

    def _is_significant(self, seconds: float, share: float = _MIN_SHARE) -> bool:
        return seconds >= max(_MIN_SECONDS, share * self._training)

    def _sole_rank(self, name: str) -> int | None:
        """The rank that has nearly all of a phase's time, among several."""
        totals = [rank.effective_seconds.get(name, 0.0) for rank in self._job.ranks]
        is_alone = len(totals) > 1 and max(totals) > 0.8 * sum(totals)
        return self._job.ranks[int(np.argmax(totals))].log.rank if is_alone else None

    def stragglers(self) -> Iterator[_Finding]:
        """One finding for each phase, of the worst rank in it."""
        groups = defaultdict(list)
        for slow in stragglers.find(self._job.profiles):
            share = _MIN_SHARE * slow.steps / len(self._steady)
            if self._is_significant(sum(slow.seconds.values()), share):
                groups[max(slow.seconds, key=slow.seconds.__getitem__)].append(slow)
        for name, group in groups.items():
            worst, *rest = sorted(group, key=lambda slow: -sum(slow.seconds.values()))
            usual, extra = worst.usual[name] / worst.steps, worst.seconds[name] / worst.steps
            summary = (
                f"Rank {worst.log.rank} on {worst.log.host} takes {_duration(usual + extra)} a "
                f"step in {name}, where the others take {_duration(usual)}, and they wait for it."
            )
            if rest:
                others = ", ".join(str(slow.log.rank) for slow in rest[:8])
                summary += f" Also slow there: rank {others}{' and more' * (len(rest) > 8)}."
            # The first steps are left out of the comparison, and were no faster.
            scale = self._job.common_steps / worst.steps
            phases = {slow_phase: lost * scale for slow_phase, lost in worst.seconds.items()}
            details = {"ranks": sorted(slow.log.rank or 0 for slow in group), "phases": phases}
            seconds, remedy = sum(phases.values()), advice.straggler(name)
            yield _Finding("straggler", seconds, name, summary, remedy, worst.log.rank, details)

    def input(self, is_one_loader: bool) -> Iterator[_Finding]:
        if (waits := self._job.worst.get(phase.FETCH)) is None:
            return
        seconds, each = float(waits.sum()), waits[self._steady]
        if is_one_loader:  # its part is the straggler's
            totals = sorted(
                rank.effective_seconds.get(phase.FETCH, 0.0) for rank in self._job.ranks
            )
            seconds = totals[(len(totals) - 1) // 2]
        long_waits = each[each > max(10 * np.median(each), 0.02)]
        is_bursty = long_waits.sum() > 0.6 * each.sum()
        # Collating a batch takes a millisecond or so, which is a large share of a tiny step.
        is_negligible = seconds < 2e-3 * self._job.length and not is_bursty
        if not self._is_significant(seconds, 0.3 if is_negligible else 0.1) or (
            is_negligible and seconds < 5
        ):
            return
        summary = f"Training waits {_duration(seconds / self._job.length)} a step for data"
        if is_bursty:
            bursts = self._steady[each > 0.3 * np.percentile(long_waits, 90)]
            summary += f", in bursts {patterns.period(bursts, self._clock) or 'at odd times'}"
        remedy, rank = (
            advice.INPUT_BURSTS if is_bursty else advice.INPUT,
            self._sole_rank(phase.FETCH),
        )
        yield _Finding("input", seconds, phase.FETCH, f"{summary}.", remedy, rank)

    def interruptions(self) -> Iterator[_Finding]:
        for name, (noun, share) in _INTERRUPTIONS.items():
            if (series := self._job.worst.get(name)) is None:
                continue
            if name == phase.COMPILE:  # a healthy program compiles in its first step or two
                series = np.append(0, series[1:])
            during = float(series[2 if name == phase.COMPILE else 1 : -1].sum())
            if self._is_significant(during, share) or (
                during and self._is_significant(during + series[-1], 0.25)
            ):
                steps = np.flatnonzero(series > 0.05 * series.max())
                times = "once" if len(steps) == 1 else f"at a time, {len(steps):,} times"
                rhythm = patterns.period(steps, self._clock)
                summary = f"{noun} took {_duration(series[steps].mean())} {times}"
                summary += f", {rhythm}." if rhythm else "."
                remedy, rank = advice.INTERRUPTIONS[name], self._sole_rank(name)
                details = {"count": len(steps), "period": rhythm}
                yield _Finding(name, float(series.sum()), name, summary, remedy, rank, details)

    def patterns(self) -> Iterator[_Finding]:
        """Each takes what it explains out of `parts`, so that the next does not report it again."""
        job = self._job
        steps = self._steady[np.isfinite(job.work[self._steady])]
        parts = {name: column[steps] for name, column in job.work_by_phase.items()}
        if len(steps) >= 10 and parts:
            yield from self._stalls(parts, steps)
            yield from self._slow_down(parts, job.batch_sizes[steps])
            yield from self._unexplained(parts)

    def _stalls(self, parts: dict[str, Array], steps: Array) -> Iterator[_Finding]:
        series = np.sum(list(parts.values()), axis=0)
        if not (stalls := patterns.stalls(series)):
            return
        seconds, count = float(stalls.excess.sum()), len(stalls.steps)
        rises = {name: (c[stalls.excess > 0] - np.median(c)).sum() for name, c in parts.items()}
        name = max(rises, key=rises.__getitem__)
        parts[name] = parts[name] - stalls.excess
        is_severe = stalls.excess.max() > max(1, 10 * np.median(series))
        if (stalls.period or is_severe) and self._is_significant(
            seconds, 0.05 if stalls.period else 0.1
        ):
            when = f"{count:,} times" if count > 1 else "once"
            when += f", {stalls.period}" if stalls.period else ""
            summary = (
                f"Training stalled in {name} for {_duration(seconds / count)}, {when}, from step "
                f"{steps[stalls.steps[0]] + 1:,}."
            )
            remedy = advice.PERIODIC_STALL if stalls.period else advice.ODD_STALL
            details = {"count": count, "period": stalls.period}
            yield _Finding("stall", seconds, name, summary, remedy, None, details)

    def _slow_down(self, parts: dict[str, Array], sizes: Array) -> Iterator[_Finding]:
        series = np.sum(list(parts.values()), axis=0)
        drift, quarter = patterns.drift(series), len(series) // 4
        if not (drift and self._is_significant(drift.seconds)):
            return
        early, late = slice(quarter), slice(-quarter, None)
        if sizes[late].sum() * series[early].sum() > 0.95 * sizes[early].sum() * series[late].sum():
            return  # the batches grew as much
        rises = {name: np.median(c[late]) - np.median(c[early]) for name, c in parts.items()}
        name = max(rises, key=rises.__getitem__)
        parts[name] = parts[name] - drift.seconds / len(series)
        summary = (
            f"Steps slowed from {_duration(drift.before)} to {_duration(drift.after)}, most of it "
            f"in {name}."
        )
        yield _Finding("slowdown", drift.seconds, name, summary, advice.SLOW_DOWN)

    def _unexplained(self, parts: dict[str, Array]) -> Iterator[_Finding]:
        """Much time between the steps, where a loader of the program's own making would be."""
        if phase.OTHER not in parts or not self._job.profiles:
            return
        between = min(
            sum(p.seconds.get((name, True), 0) for name in (phase.OTHER, phase.FETCH)) / p.steps
            for p in self._job.profiles
        )
        each = min(between, float(parts[phase.OTHER].mean()))
        if each > 0.01 and self._is_significant(seconds := each * self._job.length, 0.3):
            summary = f"{_duration(each)} of each step passes in no known phase."
            yield _Finding("other", seconds, phase.OTHER, summary, advice.UNEXPLAINED)


def _duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"
