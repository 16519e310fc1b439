"""Aggregates a run's ranks into series by step, one rank at a time to bound the memory."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from step_timer._analysis import logs, stragglers, timeline, warmup
from step_timer._analysis.logs import Array, Log, Run
from step_timer._analysis.metrics import rate
from step_timer._events import names as phase

MAX_BINS = 240
_MAX_UNMEASURED_SHARE = 0.5

PHASES_WITH_FINDINGS = (phase.FETCH, phase.GC, *warmup.OCCASIONAL)
"""The phases that have findings of their own."""


@dataclass(kw_only=True)
class Rank:
    """What is kept of one rank after its log has been aggregated."""

    log: Log
    steps: int
    wall: float
    warmup_steps: int
    host: dict[str, float]
    """The host's seconds by phase."""
    effective_seconds: dict[str, float]
    """The device's seconds by phase where they are known, and otherwise the host's."""
    has_device: bool
    misses_device: bool
    """Whether the rank used a device, but most of its intervals have no device time."""
    counts: dict[str, float]
    steady_rates: dict[str, float | None]
    bins: dict[str, Array]
    """By phase, the mean effective seconds of a step in each bin of steps."""
    profile: stragglers.Profile | None


class Job:
    """All ranks of a run. A series has an entry for each step, and one for the time after them."""

    def __init__(self, run: Run) -> None:
        self.run, self.warnings = run, list(run.warnings)
        self.ranks: list[Rank] = []
        self.length = length = max(log.steps for log in run.logs)
        self.common_steps = min(log.steps for log in run.logs)
        self.edges = np.unique(np.linspace(0, length, min(length, MAX_BINS) + 1).astype(int))
        self.reporting = np.zeros(length + 1)
        """For each step, the number of ranks that recorded it."""
        self._sums: dict[str, Array] = defaultdict(lambda: np.zeros(length + 1))
        self._device_sums: dict[str, Array] = defaultdict(lambda: np.zeros(length + 1))
        self._measuring = np.zeros(length + 1)
        """For each step, the number of ranks that have its device time."""
        self.worst: dict[str, Array] = defaultdict(lambda: np.zeros(length + 1))
        """For `PHASES_WITH_FINDINGS`, the slowest rank's time, for which the other ranks wait."""
        self.work = np.full(length, np.inf)
        """The least time of any rank in the remaining phases, which includes the least waiting."""
        self.work_by_phase: dict[str, Array] = defaultdict(lambda: np.zeros(length))
        self.batch_sizes = np.zeros(length)

    def mean(self, name: str, *, on_device: bool = False) -> Array:
        """Return a phase's seconds in each step, averaged over the ranks that measured them."""
        if on_device:
            return self._device_sums.get(name, 0) / np.maximum(self._measuring, 1)
        return self._sums.get(name, 0) / np.maximum(self.reporting, 1)

    @property
    def names(self) -> list[str]:
        return list(self._sums)

    @property
    def steady(self) -> Array:
        """The indices of the steps after warm-up."""
        first = max(rank.warmup_steps for rank in self.ranks)
        return np.flatnonzero(self.reporting[first : self.length]) + first

    @property
    def steady_on_device(self) -> Array:
        """The indices of the steps after warm-up that have a device time."""
        steady = self.steady
        return np.asarray(steady[self._measuring[steady] > 0])

    @property
    def profiles(self) -> list[stragglers.Profile]:
        return [rank.profile for rank in self.ranks if rank.profile]

    def training(self, *, on_device: bool = False) -> dict[str, Array]:
        """Return the `mean` of every phase except start-up, warm-up and shutdown."""
        names = (name for name in self.names if name not in warmup.OUTSIDE_TRAINING)
        return {name: self.mean(name, on_device=on_device) for name in names}

    def add(self, log: Log) -> None:
        """Read one rank's log, and add it to the series."""
        line = timeline.decode(*logs.read(log, self.warnings))
        steps = min(line.steps, self.length)  # a live log may have grown meanwhile
        host = line.by_step(line.host)
        warmup_steps = warmup.split_off(host, line.steps)
        effective, unmeasured = host, 0.0
        if line.device is not None:
            effective = line.by_step(line.effective_seconds())
            unmeasured = float(np.isnan(line.device).mean())
            warmup.split_off(effective, line.steps)
            is_measured = line.measured_steps()[:steps]
            self._measuring[:steps] += is_measured
            for name, column in effective.items():
                self._device_sums[name][:steps] += np.where(is_measured, column[:steps], 0.0)
        is_kept = ~line.is_lost[:steps]
        self.reporting[:steps] += is_kept
        self.reporting[-1] += 1
        for name, column in host.items():
            self._sums[name][:steps] += np.where(is_kept, column[:steps], 0.0)
            self._sums[name][-1] += column[-1]
        self._add_effective_seconds(effective, steps, is_kept)
        for name in "padded_tokens", "tokens", "samples":  # the best measure of a batch's size
            if name in line.counts:
                self.batch_sizes[:steps] += np.nan_to_num(line.counts[name][:steps])
                break

        is_steady = ~line.is_lost & (np.arange(line.steps) >= warmup_steps)
        seconds = warmup.step_seconds(host, line.steps)[is_steady]
        counts = {"steps": np.ones(line.steps), **line.counts}
        is_comparable = is_kept.all() and steps >= self.common_steps
        rank = Rank(
            log=log,
            steps=steps,
            wall=float(line.host.sum()),
            warmup_steps=warmup_steps,
            host=_totals(host),
            effective_seconds=_totals(effective),
            has_device=line.device is not None and unmeasured < 1,
            misses_device=unmeasured > _MAX_UNMEASURED_SHARE,
            counts={n: float(np.nansum(c)) for n, c in counts.items() if not np.isnan(c).all()},
            steady_rates={name: rate(c[is_steady], seconds) for name, c in counts.items()},
            bins={name: self._binned(column[:steps]) for name, column in effective.items()},
            profile=stragglers.profile(line, log, self.common_steps) if is_comparable else None,
        )
        self.ranks.append(rank)

    def _add_effective_seconds(self, columns: dict[str, Array], steps: int, is_kept: Array) -> None:
        for name in columns.keys() & PHASES_WITH_FINDINGS:
            worst = self.worst[name]
            np.maximum(worst[:steps], columns[name][:steps], out=worst[:steps])
            worst[-1] = max(worst[-1], columns[name][-1])
        parts = {
            name: column[:steps]
            for name, column in columns.items()
            if warmup.is_steady(name) and name not in PHASES_WITH_FINDINGS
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
