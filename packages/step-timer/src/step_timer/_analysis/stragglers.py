"""Tells the ranks that are slow from those that wait for them.

Ranks in lockstep all have one step time, and each has some phase that is longer than the others'.
The difference is in when it starts. A waiting rank enters its long phase early, and leaves it with
the rest. A slow one enters on time, and leaves late.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from step_timer._analysis import warmup
from step_timer._analysis.logs import Array, Log
from step_timer._analysis.timeline import OTHER, Timeline
from step_timer._events import names as phase

_FIRST_STEP = 2
_ANCHOR_EVENTS = 4096
_RARE = (*warmup.OCCASIONAL, phase.GC)

Slot = tuple[str, bool]
"""A place in the step: a phase, or with True, the `other` time that follows that phase."""


@dataclass
class Profile:
    """A rank's mean step, over the steps that all ranks have."""

    log: Log
    steps: int
    start: float
    seconds: dict[Slot, float]
    squares: dict[Slot, float]
    """The sum of the squared intervals, for the noise."""
    counts: dict[Slot, float]
    order: dict[str, float]
    """Each phase's mean position in a step."""


class Straggler(NamedTuple):
    log: Log
    seconds: dict[str, float]
    """Its own excess over the other ranks, by phase."""
    usual: dict[str, float]
    steps: int


def profile(line: Timeline, log: Log, common_steps: int) -> Profile | None:
    if common_steps < _FIRST_STEP + 2:
        return None
    firsts = np.searchsorted(line.step_of, np.arange(_FIRST_STEP, common_steps + 1))
    window, width, effective_seconds = (
        slice(firsts[0], firsts[-1]),
        len(line.names),
        line.effective_seconds(),
    )
    rest, taken = line.without_pauses(effective_seconds)
    phases, lengths = line.phases[window], rest[window]
    is_other = phases == OTHER
    slots = np.where(is_other, line.phases[window.start - 1 : window.stop - 1] + width, phases)
    keys = [(name, follows) for follows in (False, True) for name in line.names]
    counts = np.bincount(slots, minlength=2 * width)
    sums = [np.bincount(slots, weights, 2 * width) for weights in (lengths, lengths * lengths)]
    seconds, squares, occurrences = (
        {keys[i]: float(column[i]) for i in np.flatnonzero(counts)} for column in (*sums, counts)
    )
    for name, (intervals, amounts) in taken.items():
        inside = amounts[(intervals >= window.start) & (intervals < window.stop)]
        seconds[name, False] = seconds.get((name, False), 0) + float(inside.sum())
        squares[name, False] = squares.get((name, False), 0) + float(inside @ inside)
    sample = slice(0, firsts[:1000][-1] - window.start)
    positions = (
        np.arange(sample.stop) - (firsts - window.start)[line.step_of[window][sample] - _FIRST_STEP]
    )
    ranked = np.bincount(phases[sample], positions, width) / np.bincount(
        phases[sample], minlength=width
    ).clip(1)
    start = log.epoch + float(_ends(line, effective_seconds)[firsts[:-1] - 1].mean())
    order = dict(zip(line.names, ranked.tolist(), strict=True))
    return Profile(log, len(firsts) - 1, start, seconds, squares, occurrences, order)


def _ends(line: Timeline, effective_seconds: Array) -> Array:
    """When the device reached each event. It is never ahead of the host, and at times level."""
    if line.device is None:
        return line.ends
    elapsed, blocks = (
        np.cumsum(effective_seconds),
        np.arange(0, len(effective_seconds), _ANCHOR_EVENTS),
    )
    offsets = np.maximum.reduceat(line.ends - elapsed, blocks)
    ends: Array = elapsed + np.repeat(offsets, _ANCHOR_EVENTS)[: len(effective_seconds)]
    return ends


def find(profiles: list[Profile]) -> Iterator[Straggler]:
    if len(profiles) < 2:
        return
    order = {name: place for p in reversed(profiles) for name, place in p.order.items()}
    # `other` after `other` is what follows the step's own event: the start of the next.
    order |= dict.fromkeys([phase.OTHER, phase.GC, phase.COMPILE], -1)
    slots = sorted({s for p in profiles for s in p.seconds}, key=lambda s: (order[s[0]], s))
    seconds, squares, counts = (
        np.array([[getattr(p, table).get(slot, 0.0) for slot in slots] for p in profiles])
        for table in ("seconds", "squares", "counts")
    )
    steps = profiles[0].steps
    variances = (squares - seconds**2 / counts.clip(1) * (counts >= steps)).clip(0)
    starts = np.array([p.start for p in profiles])
    leaves = (starts - starts.min())[:, None] * steps + np.cumsum(seconds, axis=1)
    leaves -= _clock_skews(profiles, leaves, slots, steps)[:, None]
    busy = seconds - _waits(slots, leaves - seconds, seconds, variances)
    usual = np.sort(busy, axis=0)[(len(profiles) - 1) // 2]
    noise = np.sqrt(variances + np.median(variances, axis=0))
    is_slow = (busy - usual > 2 * noise) & (busy > 1.2 * usual)
    for row in np.flatnonzero(is_slow.any(axis=1)):
        found = Straggler(profiles[row].log, {}, {}, steps)
        for column in np.flatnonzero(is_slow[row]):
            name = phase.OTHER if slots[column][1] else slots[column][0]
            if warmup.is_steady(name) and name not in (phase.GC, phase.BACKWARD_WAIT):
                found.seconds[name] = found.seconds.get(name, 0) + float(
                    busy[row, column] - usual[column]
                )
                found.usual[name] = found.usual.get(name, 0) + float(usual[column])
        if found.seconds:
            yield found


def _waits(slots: list[Slot], enters: Array, seconds: Array, variances: Array) -> Array:
    """By rank and slot, the time that only made up for having entered before the last rank."""
    last, columns = enters.argmax(axis=0), np.arange(len(slots))
    earliness = enters[last, columns] - enters
    # Waiting for a rare, long pause such as a checkpoint makes a slot as uneven as the pause is.
    is_rare = np.array([name in _RARE and not follows for name, follows in slots])
    usually_enters = enters - np.cumsum(seconds * is_rare, axis=1)
    is_even = variances < 0.3 * (variances * is_rare).sum(axis=1).max()
    usual_earliness = np.minimum(earliness, usually_enters.max(axis=0) - usually_enters)
    excess = seconds - seconds[last, columns]
    waits: Array = np.minimum(np.where(is_even, usual_earliness, earliness), excess).clip(0)
    waits[waits < 0.3 * excess] = 0  # a rank that leaves long after the last did not wait for it
    waits[:, [slot == (phase.FETCH, False) for slot in slots]] = 0  # a loader waits for no rank
    return waits


def _clock_skews(profiles: list[Profile], leaves: Array, slots: list[Slot], steps: int) -> Array:
    """How far each host's clock is off. Ranks in lockstep are level at some point of the step."""
    skews, hosts = np.zeros(len(profiles)), np.array([p.log.host for p in profiles])
    meetings = [
        slots.index(s)
        for s in ((phase.BACKWARD_WAIT, False), (phase.BACKWARD, False))
        if s in slots
    ]
    for host in set(hosts) - {hosts[0]}:
        lateness = np.median(leaves[hosts == host] - leaves[0], axis=0)
        if np.abs(lateness).min() > 0.2 * np.ptp(lateness) + 1e-3 * steps:
            skews[hosts == host] = lateness[meetings[0] if meetings else -1]
    return skews
