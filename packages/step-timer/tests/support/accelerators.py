"""The tests of timing on a GPU, for either framework. On CPU the GPU is simulated."""

import time

import pytest

from step_timer import Recorder, StepTimer, report

LOADS = {"fetch": 1, "fwd": 2, "bwd": 4, "opt": 1}


class SimulatedGpu:
    """A queue that makes no progress until the host waits for it, and the host's clock."""

    def __init__(self, monkeypatch):
        self._now = self._queued = 0.0
        monkeypatch.setattr(time, "perf_counter", lambda: self._now)

    def work(self, units):
        self._queued += units / 100

    def synchronize(self):
        self._now = self._queued

    def event(self, enable_timing=False):
        gpu = self

        class Event:
            def record(self):
                self.time = gpu._queued

            def query(self):
                return self.time <= gpu._now

            def synchronize(self):
                gpu._now = max(gpu._now, self.time)

            def elapsed_time(self, end):
                assert enable_timing
                end.synchronize()  # as Paddle's does
                return 1e3 * (end.time - self.time)

        return Event()


class RealGpu:
    """`module` is `torch.cuda` or `paddle.device`. A unit of work is a product of matrices."""

    def __init__(self, module, matrix):
        self.event, self.synchronize, self._matrix = module.Event, module.synchronize, matrix
        self.work(20)  # until its clocks have risen
        self.synchronize()

    def work(self, units):
        for _ in range(units):
            self._matrix @ self._matrix


def record(recorder, gpu, steps, count=None):
    for _ in range(steps):
        for name, units in LOADS.items():
            gpu.work(units)
            recorder.mark(name)
        recorder.step(tokens=count)


def waits(gpu, work):
    """Whether `work` returns only once the GPU has done what was queued before it."""
    for _ in range(2):  # loading a kernel and pinning memory may wait, the first time
        gpu.work(200)
        (queued := gpu.event()).record()
        work()
        has_waited = queued.query()
        gpu.synchronize()
    return has_waited


class Timing:
    """Needs the fixtures `gpu`, and `seven`, a tensor on it."""

    def test_the_recorder_never_synchronizes(self, gpu, seven, tmp_path, capsys):
        def train():
            with Recorder(tmp_path, callback=lambda *_: None, every=2) as recorder:
                record(recorder, gpu, 3, seven)
                with recorder.section("checkpoint"):
                    gpu.work(1)
                recorder.metrics()

        assert not waits(gpu, train)
        assert waits(gpu, StepTimer(enabled=True).now)
        assert "step-timer:" not in capsys.readouterr().err

    def test_the_recorder_agrees_with_the_blocking_timer(self, gpu, seven, tmp_path):
        timer, profiles = StepTimer(enabled=True), []
        for _ in range(12):
            timer.mark("start")
            for name, units in LOADS.items():
                gpu.work(units)
                timer.mark(name)
            profiles.append(timer.profile(7))
        with Recorder(tmp_path) as recorder:
            record(recorder, gpu, 12, seven)
            gpu.synchronize()
            metrics = recorder.metrics()
        for name in LOADS:
            median = sorted(profile[f"{name}_ms"] for profile in profiles)[6]
            assert metrics[f"{name}_device_ms"] == pytest.approx(median, rel=0.15)
        assert report(tmp_path)["rates"]["tokens"]["total"] == 12 * 7
