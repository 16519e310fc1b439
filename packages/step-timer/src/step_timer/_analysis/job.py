"""Folds a run's ranks, one at a time, into series by step. Memory does not grow with the ranks."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from step_timer._analysis import logs, stragglers, timeline, warmup
from step_timer._analysis.logs import Array, Log, Run
from step_timer._analysis.metrics import rate
from step_timer._events import names as phase

MAX_BINS = 240

PHASES_WITH_FINDINGS = (phase.FETCH, phase.GC, *warmup.OCCASIONAL)
"""The phases that have findings of their own."""


@dataclass
class Rank:
    log: Log
    steps: int
    wall: float
    warmup_steps: int
    host: dict[str, float]
    """Seconds by phase."""
    effective_seconds: dict[str, float]
    has_device: bool
    """Whether `effective_seconds` is the device's time."""
    counts: dict[str, float]
    steady_rates: dict[str, float | None]
    bins: dict[str, Array]
    """By phase, the mean seconds of a step in each bin of steps."""
    profile: stragglers.Profile | None


class Job:
    """Each series has an entry for each step, and one for what follows the last."""

    def __init__(self, run: Run) -> None:
        self.run, self.warnings = run, list(run.warnings)
        self.ranks: list[Rank] = []
        self.length = length = max(log.steps for log in run.logs)
        self.common_steps = min(log.steps for log in run.logs)
        self.edges = np.unique(np.linspace(0, length, min(length, MAX_BINS) + 1).astype(int))
        self.reporting = np.zeros(length + 1)
        """The ranks that have each step."""
        self._sums: dict[str, Array] = defaultdict(lambda: np.zeros(length + 1))
        self.worst: dict[str, Array] = defaultdict(lambda: np.zeros(length + 1))
        """Of each named cost, the most on any rank. The others wait for that one."""
        self.work = np.full(length, np.inf)
        """The least that any rank took, named costs apart, and so with the least waiting."""
        self.work_by_phase: dict[str, Array] = defaultdict(lambda: np.zeros(length))
        self.batch_sizes = np.zeros(length)

    def mean(self, name: str) -> Array:
        """Host seconds of a phase in each step, over the ranks."""
        return self._sums.get(name, 0) / np.maximum(self.reporting, 1)

    @property
    def names(self) -> list[str]:
        return list(self._sums)

    @property
    def steady(self) -> Array:
        """The steps after warm-up."""
        first = max(rank.warmup_steps for rank in self.ranks)
        return np.flatnonzero(self.reporting[first : self.length]) + first

    @property
    def profiles(self) -> list[stragglers.Profile]:
        return [rank.profile for rank in self.ranks if rank.profile]

    def training(self) -> dict[str, Array]:
        """The `mean` of every phase from the end of warm-up to the last step."""
        return {name: self.mean(name) for name in self.names if name not in warmup.OUTSIDE_TRAINING}

    def add(self, log: Log) -> None:
        line = timeline.decode(*logs.read(log, self.warnings))
        steps = min(line.steps, self.length)  # a live log may have grown meanwhile
        host = line.by_step(line.host)
        warmup_steps = warmup.split_off(host, line.steps)
        effective_seconds = host
        if line.device is not None:
            effective_seconds = line.by_step(line.effective_seconds())
            warmup.split_off(effective_seconds, line.steps)
        is_kept = ~line.is_lost[:steps]
        self.reporting[:steps] += is_kept
        self.reporting[-1] += 1
        for name, column in host.items():
            self._sums[name][:steps] += column[:steps] * is_kept
            self._sums[name][-1] += column[-1]
        self._add_effective_seconds(effective_seconds, steps, is_kept)
        sizes = next(
            (line.counts[n] for n in ("padded_tokens", "tokens", "samples") if n in line.counts),
            None,
        )
        if sizes is not None:
            self.batch_sizes[:steps] += np.nan_to_num(sizes[:steps])

        is_steady = ~line.is_lost & (np.arange(line.steps) >= warmup_steps)
        seconds = warmup.step_seconds(host, line.steps)[is_steady]
        counts = {"steps": np.ones(line.steps), **line.counts}
        is_comparable = is_kept.all() and steps >= self.common_steps
        self.ranks.append(
            Rank(
                log,
                steps,
                float(line.host.sum()),
                warmup_steps,
                _totals(host),
                _totals(effective_seconds),
                line.device is not None and not np.isnan(line.device).all(),
                {n: float(np.nansum(c)) for n, c in counts.items() if not np.isnan(c).all()},
                {name: rate(column[is_steady], seconds) for name, column in counts.items()},
                {name: self._binned(column[:steps]) for name, column in host.items()},
                stragglers.profile(line, log, self.common_steps) if is_comparable else None,
            )
        )

    def _add_effective_seconds(
        self, effective_seconds: dict[str, Array], steps: int, is_kept: Array
    ) -> None:
        for name in effective_seconds.keys() & PHASES_WITH_FINDINGS:
            worst = self.worst[name]
            np.maximum(worst[:steps], effective_seconds[name][:steps], out=worst[:steps])
            worst[-1] = max(worst[-1], effective_seconds[name][-1])
        parts = {
            n: c[:steps]
            for n, c in effective_seconds.items()
            if warmup.is_steady(n) and n not in PHASES_WITH_FINDINGS
        }
        work = sum(parts.values(), np.zeros(steps))
        is_least = is_kept & (work < self.work[:steps])
        np.copyto(self.work[:steps], work, where=is_least)
        for name in parts.keys() | self.work_by_phase.keys():
            np.copyto(self.work_by_phase[name][:steps], parts.get(name, 0.0), where=is_least)

    def _binned(self, column: Array) -> Array:
        edges = np.minimum(self.edges, len(column))
        with np.errstate(invalid="ignore"):
            binned: Array = np.diff(np.append(0, np.cumsum(column))[edges]) / np.diff(edges)
        return binned.astype(np.float32)


def aggregate(run: Run) -> Job:
    job = Job(run)
    for log in run.logs:
        job.add(log)
    return job


def _totals(columns: dict[str, Array]) -> dict[str, float]:
    return {name: float(column.sum()) for name, column in columns.items()}
