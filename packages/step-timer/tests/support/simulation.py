"""Records made-up runs on a simulated clock, so that every figure is known exactly."""

import gc
import os
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from step_timer import Recorder, _recorder
from step_timer._events import log_writer

PHASES = {"fetch": 0.001, "forward": 0.010, "backward": 0.020, "optimizer": 0.004}
STEP = PHASES | {"other": 0.001}


def noisy(seed, spread=0.15):
    """Return a function that draws the phases of one step."""
    rng = np.random.default_rng(seed)
    return lambda *_: {name: s * rng.lognormal(0, spread) for name, s in STEP.items()}


class Time:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now


class WallClock:
    """Stands in for the `time` module."""

    def __init__(self, clock, epoch):
        self.perf_counter, self.time = clock, lambda: epoch + clock()
        self.strftime = lambda _: "simulated"


@contextmanager
def simulated(out=None, rank=None, world_size=None, host="host", epoch=1.7e9, **options):
    """Yield a recorder, and the time that it reads."""
    time = options.pop("time", None) or Time()
    ranks = {} if rank is None else {"RANK": str(rank), "WORLD_SIZE": str(world_size)}
    with (
        patch.object(_recorder, "perf_counter", time),
        patch.object(log_writer, "time", WallClock(time, epoch)),
        patch("platform.node", lambda: host),
        patch.dict(os.environ, ranks),
        Recorder(out, **options) as recorder,
    ):
        gc.callbacks.pop()  # real collections have no place in simulated time
        yield recorder, time


def record(out, steps, counts=None, **options):
    """Write a log. Each step is a dict, or a list of pairs, of its phases' seconds."""
    with simulated(out, **options) as (recorder, time):
        for step in steps:
            for name, seconds in step.items() if isinstance(step, dict) else step:
                time.now += seconds
                recorder.mark(name)
            recorder.step(**counts or {})
    return out


def lockstep(out, world_size, own_time, meets_in="backward", steps=100, hosts=None):
    """`own_time(rank, step)` returns the phases. All ranks leave `meets_in` together."""
    clocks, logs = [0.0] * world_size, [[] for _ in range(world_size)]
    for step in range(steps):
        plans = [own_time(rank, step) for rank in range(world_size)]
        for log in logs:
            log.append([])
        for name in plans[0]:
            ends = [clock + plan[name] for clock, plan in zip(clocks, plans, strict=True)]
            ends = [max(ends)] * world_size if name == meets_in else ends
            for log, start, end in zip(logs, clocks, ends, strict=True):
                log[-1].append((name, end - start))
            clocks = ends
    for rank, log in enumerate(logs):
        record(out, log, rank=rank, world_size=world_size, **(hosts[rank] if hosts else {}))
    return out


class LaggingDevice:
    """A queue of work behind the host. Asking for what it has not reached is an error."""

    def __init__(self, time):
        self.time, self.busy_until, self.events, self.is_capturing = time, 0.0, 0, False

    def launch(self, seconds):
        self.busy_until = max(self.busy_until, self.time.now) + seconds

    def event(self):
        self.events += 1
        return {"at": None}

    def is_usable(self):
        return not self.is_capturing

    def record(self, event):
        assert not self.is_capturing
        event["at"] = max(self.busy_until, self.time.now)

    def is_ready(self, event):
        assert not self.is_capturing
        return event["at"] is None or event["at"] <= self.time.now  # as CUDA has it

    def seconds(self, start, end):
        assert start["at"] <= end["at"] <= self.time.now
        return end["at"] - start["at"]

    def stage(self, count):
        return Count(self, count.value)


class Count:
    """A number that the device will have once it has done the work queued so far."""

    is_cpu = False

    def __init__(self, device, value):
        self.device, self.value, self.ready_at = device, value, device.busy_until

    def __float__(self):
        assert self.ready_at <= self.device.time.now
        return float(self.value)
