"""Renders a run as Chrome trace events, which Perfetto opens."""

import json
from collections.abc import Iterator

import numpy as np

from step_timer._analysis import timeline
from step_timer._analysis.job import Job
from step_timer._analysis.logs import Array

DEFAULT_RANK_STEPS = 50_000
"""This many steps, over all ranks, make half a million events, which a browser still opens."""


def events(job: Job, steps: range) -> Iterator[str]:
    """Yield the trace's JSON in pieces, with one process for each rank."""
    run = job.run
    origin = min(log.epoch + log.started for log in run.logs)
    yield '{"displayTimeUnit":"ms","traceEvents":[\n'
    for index, log in enumerate(run.logs):
        line, process = job.load(log)[0], (log.rank or 0) + 1
        label = {"name": f"{log.label} on {log.host}"}
        if index:
            yield ","
        yield json.dumps({"ph": "M", "name": "process_name", "pid": process, "args": label})
        # A range that reaches the last step also includes what follows that step.
        stop = steps.stop + 1 if steps.stop >= line.steps else steps.stop
        window = slice(*np.searchsorted(line.step_of, [steps.start, stop]))
        ends = line.ends + (log.epoch - origin)
        starts = ends - line.host

        is_shown = (line.host[window] > 0) | (line.phases[window] != timeline.OTHER)
        shown = np.flatnonzero(is_shown) + window.start
        numbers, firsts = np.unique(line.step_of[window], return_index=True)
        bounds = np.append(firsts + window.start, window.stop)
        is_step = numbers < line.steps
        yield from _track(
            process,
            thread=1,
            title="steps",
            names=[f"step {number + 1}" for number in numbers[is_step]],
            starts=starts[bounds[:-1][is_step]],
            ends=ends[bounds[1:][is_step] - 1],
        )
        yield from _track(
            process,
            thread=2,
            title="phases",
            names=[line.names[phase] for phase in line.phases[shown]],
            starts=starts[shown],
            ends=ends[shown],
            device=None if line.device is None else line.device[shown],
        )
        for thread, (name, (begins, lengths, where)) in enumerate(line.pauses.items(), 3):
            inside = (where >= window.start) & (where < window.stop)
            begins = begins[inside] + (log.epoch - origin)
            yield from _track(
                process,
                thread=thread,
                title=name,
                names=[name] * len(begins),
                starts=begins,
                ends=begins + lengths[inside],
            )
    yield "\n]}\n"


def _track(
    process: int,
    *,
    thread: int,
    title: str,
    names: list[str],
    starts: Array,
    ends: Array,
    device: Array | None = None,
) -> Iterator[str]:
    if not names:
        return
    place = f'"pid":{process},"tid":{process * 10 + thread}'
    yield f',\n{{"ph":"M","name":"thread_name",{place},"args":{{"name":"{title}"}}}}'
    # Times are integer microseconds, so that neighbours never overlap by a rounding error.
    stops = np.round(ends * 1e6).astype(np.int64)
    begins = np.maximum(np.round(starts * 1e6), np.append(0, stops[:-1]))
    begins = np.minimum(begins, stops).astype(np.int64)
    on_device = [np.nan] * len(names) if device is None else device.tolist()
    quoted = {name: json.dumps(name) for name in set(names)}
    for name, begin, stop, seconds in zip(
        names, begins.tolist(), stops.tolist(), on_device, strict=True
    ):
        more = f',"args":{{"device_ms":{1e3 * seconds:.3f}}}' if seconds >= 0 else ""
        times = f'"ts":{begin},"dur":{stop - begin}'
        yield f',\n{{"ph":"X","name":{quoted[name]},{place},{times}{more}}}'
