"""Computes a running recorder's flat metrics, for a dashboard."""

import numpy as np

from step_timer._analysis import timeline, warmup
from step_timer._analysis.logs import RECORD, Array
from step_timer._events.buffer import EventBuffer
from step_timer._events.flops import Flops

PERCENTILES = (50, 90, 99)


def recent_metrics(buffer: EventBuffer, last: int) -> dict[str, float]:
    """Summarize up to `last` of the steps that the buffer has written."""
    lines, wanted = [], buffer.written_steps - last
    for line in reversed(buffer.recent):
        lines.append(line)
        steps_before = np.frombuffer(line, RECORD, 1)["value"][0]
        if steps_before < wanted:
            break
    records = np.frombuffer(b"".join(reversed(lines)), RECORD)
    has_facts = bool(buffer.settings.get("facts"))
    recent = timeline.decode(records, buffer.kinds.names, has_facts=has_facts, is_complete=False)
    columns = recent.by_step(recent.host)
    # Records that start in mid-run may start in mid-step.
    first = 1 if recent.first_step else warmup.split_off(columns, recent.steps)
    window = slice(max(first, recent.steps - last), recent.steps)
    if window.start >= window.stop:
        return {}
    seconds = warmup.step_seconds(columns, recent.steps)[window]
    found = {"step_ms": 1e3 * seconds.mean()}
    found |= {f"step_p{p}_ms": 1e3 * np.percentile(seconds, p) for p in PERCENTILES}
    for name, column in columns.items():
        if name not in warmup.OUTSIDE_TRAINING:
            found[f"{name}_ms"] = 1e3 * column[window].mean()
    if recent.device is not None:
        for name, column in recent.by_step(recent.device).items():
            found[f"{name}_device_ms"] = 1e3 * _mean(column[window])
    rates = {name: rate(column[window], seconds) for name, column in recent.counts.items()}
    rates["steps"] = rate(np.ones_like(seconds), seconds)
    found |= {f"{name}_per_s": value for name, value in rates.items() if value is not None}
    flops = Flops(**buffer.settings["flops"])
    achieved = flops.per_second(rates)
    if achieved and flops.peak:
        found["mfu"] = achieved / flops.peak
    return {name: float(value) for name, value in found.items() if np.isfinite(value)}


def rate(counts: Array, seconds: Array) -> float | None:
    """Return the count per second. A missing count is zero, since a loader may read ahead."""
    if np.isnan(counts).all() or seconds.sum() <= 0:
        return None
    return float(np.nansum(counts) / seconds.sum())


def _mean(values: Array) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan
