"""Decodes one rank's records into intervals that cover its wall time, and sums them by step."""

from dataclasses import dataclass

import numpy as np

from step_timer._analysis.logs import MAX_SECONDS, Array
from step_timer._events import log_format
from step_timer._events import names as phase

_ABSORBED_BY = {
    phase.COMPILE: (phase.EVALUATION, phase.CHECKPOINT),
    phase.GC: (phase.EVALUATION, phase.CHECKPOINT, phase.STARTUP),
}
"""For each kind of pause, the phases that keep its time when it occurs inside them."""

_FIXED = (phase.OTHER, phase.GC, phase.COMPILE, phase.UNRECORDED, phase.SHUTDOWN)
"""Every timeline's names start with these."""
OTHER = _FIXED.index(phase.OTHER)
_UNRECORDED = _FIXED.index(phase.UNRECORDED)
_SHUTDOWN = _FIXED.index(phase.SHUTDOWN)

_MAX_COUNT = 1e18
_MAX_LOST_STEPS_PER_RECORD = 1000
"""These limits keep a damaged value from overflowing a sum, or from exhausting the memory."""


@dataclass(kw_only=True)
class Timeline:
    """Each interval ends at an event. What follows the last step counts as one more step."""

    names: list[str]
    first_step: int
    steps: int
    """The number of steps after `first_step`, lost ones included."""
    ends: Array
    host: Array
    """Each interval's seconds on the host."""
    device: Array | None
    """Each interval's seconds on the device, or NaN where they were not measured."""
    phases: Array
    """For each interval, an index into `names`."""
    step_of: Array
    pauses: dict[str, tuple[Array, Array, Array]]
    """By name, the pauses' starts, their lengths, and the intervals that contain them."""
    counts: dict[str, Array]
    is_lost: Array
    """For each step, whether some of its events were in a missing line."""

    def effective_seconds(self) -> Array:
        """Return the device's time where known: a host that runs ahead of it loses nothing."""
        if self.device is None:
            return self.host
        is_known = ~np.isnan(self.device)
        seconds = np.where(is_known, self.device, self.host)
        if is_known.any():
            # The last events have no device time. The host ran ahead in them by the device's lag.
            tail = len(seconds) - int(np.argmax(is_known[::-1]))
            lags = np.cumsum(seconds[:tail] - self.host[:tail])
            lag = lags[-1] - min(lags.min(), 0)
            seconds[tail:] = np.diff(np.maximum(np.cumsum(self.host[tail:]) - lag, 0), prepend=0)
        return seconds

    def measured_steps(self) -> Array:
        """Return for each step whether all of its intervals have a device time."""
        if self.device is None:
            return np.zeros(self.steps, bool)
        gaps = np.bincount(self.step_of, np.isnan(self.device), self.steps + 1)
        return np.asarray((gaps[: self.steps] == 0) & ~self.is_lost)

    def continuations(self) -> Array:
        """Return for each interval whether only a pause's event divides it from the one before."""
        found = np.zeros(len(self.host) + 1, bool)
        for _, seconds, where in self.pauses.values():
            isolated = where[self.host[where] == seconds]
            found[isolated] = found[isolated + 1] = True
        is_alike = (np.diff(self.phases) == 0) & (np.diff(self.step_of) == 0)
        return np.asarray(found[:-1] & np.append(False, is_alike))

    def without_pauses(self, lengths: Array) -> tuple[Array, dict[str, tuple[Array, Array]]]:
        """Subtract the pauses. Also return, by name, the intervals and the amounts taken."""
        taken = {}
        for name, (_, seconds, where) in self.pauses.items():
            intervals, inverse = np.unique(where, return_inverse=True)
            amounts = np.minimum(np.bincount(inverse, seconds, len(intervals)), lengths[intervals])
            lengths = lengths.copy() if len(intervals) else lengths
            lengths[intervals] -= amounts
            taken[name] = intervals, amounts
        return lengths, taken

    def by_step(self, lengths: Array) -> dict[str, Array]:
        """Return each occurring phase's seconds in each step, and after the last step."""
        rest, taken = self.without_pauses(lengths)
        rows = self.steps + 1
        table = np.bincount(self.phases * rows + self.step_of, rest, len(self.names) * rows)
        occurs = np.bincount(self.phases, minlength=len(self.names)) > 0
        columns: dict[str, Array] = {}
        for name, column, is_used in zip(self.names, table.reshape(-1, rows), occurs, strict=True):
            if is_used:
                name = phase.BACKWARD if name == phase.BACKWARD_WAIT else name
                columns[name] = columns[name] + column if name in columns else column
        for name, (intervals, amounts) in taken.items():
            if len(intervals):
                column = np.bincount(self.step_of[intervals], amounts, rows)
                columns[name] = columns.get(name, 0) + column
        return columns


def decode(records: Array, names: list[str], *, is_complete: bool = True) -> Timeline:
    """Decode a log, or with `is_complete` False its recent lines, which start at any step."""
    kinds, values = np.ascontiguousarray(records["kind"]), np.ascontiguousarray(records["value"])
    lines = np.flatnonzero(kinds == log_format.STEPS_BEFORE)
    places = np.flatnonzero(kinds < log_format.STEPS_BEFORE)
    events, ends = kinds[places], values[places]
    firsts = np.searchsorted(places, lines)  # each line's first event
    before, line_steps = values[lines + 1], values[lines].astype(np.int64)
    first_step = 0 if is_complete or not len(lines) else int(line_steps[0])
    line_steps -= first_step

    is_step = events == log_format.STEP
    step_of = np.cumsum(is_step) - is_step
    max_lost = len(records) * _MAX_LOST_STEPS_PER_RECORD
    skipped = np.maximum.accumulate(np.clip(line_steps - step_of[firsts], 0, max_lost))
    if skipped.any():
        step_of += np.repeat(skipped, np.diff(firsts, append=len(events)))
    steps = 0
    if len(events):
        steps = int(step_of[-1]) + 1 if is_step[-1] else int(step_of[-1])

    all_names, phases = _phases(events, names)
    host = np.diff(ends, prepend=0.0)
    gaps = before[1:] - ends[firsts[1:] - 1]
    host[firsts] = ends[firsts] - before

    def column(kind: int, starts: Array, size: int) -> Array | None:
        """Gather values that a line has either for all of its events or steps, or for none."""
        found = np.flatnonzero(kinds == kind)
        if not len(found):
            return None
        line_firsts = np.searchsorted(found, lines)
        index = np.arange(len(found)) + np.repeat(
            starts - line_firsts, np.diff(line_firsts, append=len(found))
        )
        result, numbers = np.full(size + 1, np.nan), values[found]
        result[np.minimum(index, size)] = np.where(
            (numbers >= 0) & (numbers < _MAX_COUNT), numbers, np.nan
        )
        return result[:size]

    device = column(log_format.DEVICE, firsts, len(events))
    columns = {
        name: column(kind, step_of[firsts], steps) for name, kind in log_format.COUNTS.items()
    }
    counts = {name: found for name, found in columns.items() if found is not None}

    is_lost = np.zeros(steps + 1, bool)
    if len(lines) and (skipped[0] or (gaps > 0).any()):
        at = firsts[1:][gaps > 0]
        is_lost[:steps] = np.bincount(step_of[is_step], minlength=steps) == 0
        is_lost[step_of[at]] = is_lost[skipped[0]] = True
        ends, host = np.insert(ends, at, before[1:][gaps > 0]), np.insert(host, at, gaps[gaps > 0])
        phases, step_of = np.insert(phases, at, _UNRECORDED), np.insert(step_of, at, step_of[at])
        device = None if device is None else np.insert(device, at, np.nan)
    if is_complete and steps:
        tail = phases[np.searchsorted(step_of, steps) :]
        tail[tail == OTHER] = _SHUTDOWN

    pauses = {}
    for name, (starts, stops) in _pauses(kinds, values).items():
        where = np.minimum(np.searchsorted(ends, (starts + stops) / 2), len(ends) - 1)
        counted = ~np.isin(all_names, _ABSORBED_BY[name])[phases[where]]
        pauses[name] = starts[counted], (stops - starts)[counted], where[counted]
    return Timeline(
        names=all_names,
        first_step=first_step,
        steps=steps,
        ends=ends,
        host=host,
        device=device,
        phases=phases,
        step_of=step_of,
        pauses=pauses,
        counts=counts,
        is_lost=is_lost[:steps],
    )


def _phases(events: Array, names: list[str]) -> tuple[list[str], Array]:
    """Return the timeline's names, and each event's index into them."""
    all_names = list(dict.fromkeys([*_FIXED, *names]))
    table = np.full(log_format.STEPS_BEFORE, OTHER)
    for kind, name in enumerate(names, log_format.FIRST_NAME):
        table[kind] = table[kind + log_format.SECTION] = all_names.index(name)
    phases = table[events]
    if len(pending := np.flatnonzero(events == log_format.PENDING)):
        marks = np.flatnonzero((events != log_format.PENDING) & (events < log_format.SECTION))
        phases[pending] = np.append(phases[marks], OTHER)[np.searchsorted(marks, pending)]
    return all_names, phases


def _pauses(kinds: Array, values: Array) -> dict[str, tuple[Array, Array]]:
    """Return the pauses' starts and stops. A pause inside another counts as part of the outer."""
    found: dict[str, tuple[Array, Array]] = {}
    outer_starts = outer_stops = np.empty(0)
    for name in phase.COMPILE, phase.GC:
        times = values[kinds == log_format.PAUSES[name]]
        starts, stops = times[: len(times) // 2 * 2].reshape(-1, 2).T
        is_valid = (starts > -MAX_SECONDS) & (starts <= stops) & (stops < MAX_SECONDS)
        order = np.argsort(starts[is_valid])
        starts, stops = starts[is_valid][order], stops[is_valid][order]
        reach = np.maximum.accumulate(np.append(-np.inf, stops))[:-1]
        enclosing = np.append(-np.inf, outer_stops)[np.searchsorted(outer_starts, starts, "right")]
        is_outermost = stops > np.maximum(reach, enclosing)
        found[name] = outer_starts, outer_stops = starts[is_outermost], stops[is_outermost]
    return found
