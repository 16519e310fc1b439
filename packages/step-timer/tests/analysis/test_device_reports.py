"""Reports on a device that lags behind the host. The oracle is the device's own idle time."""

import json
import re
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from step_timer import report
from step_timer._events import buffer

from ..support.commands import invoke
from ..support.simulation import LaggingDevice, Time, simulated


class Loop:
    def __init__(self, recorder, device):
        self.recorder, self.device, self.time = recorder, device, device.time
        self.idle = {"gc": 0.0, "compile": 0.0}
        self.paused = dict(self.idle)

    def host(self, seconds):
        self.time.now += seconds

    def wait(self):
        self.time.now = max(self.time.now, self.device.busy_until)

    def _collect(self, seconds):
        self.recorder._buffer.on_collection("start", {})
        self.host(seconds)
        self.recorder._buffer.on_collection("stop", {})

    def _account(self, name, start):
        self.paused[name] += self.time.now - start
        self.idle[name] += max(self.time.now - max(start, self.device.busy_until), 0)

    def gc(self, seconds):
        start = self.time.now
        self._collect(seconds)
        self._account("gc", start)

    def compile(self, seconds):
        """As the tracker reports one. A collection inside it is part of it."""
        events, start = self.recorder._buffer, self.time.now
        event = events.device.pause_event()
        self.host(seconds / 4)
        self._collect(seconds / 2)
        self.host(seconds / 4)
        events.end_pause("compile", start, self.time.now, event)
        self._account("compile", start)

    def launch(self, seconds):
        self.device.launch(seconds)
        self.host(1e-3)

    def mark(self, _):
        self.recorder.mark("forward")


@contextmanager
def loop_on_a_device(out, **options):
    device = LaggingDevice(time := Time())
    with (
        patch.object(buffer, "perf_counter", time),
        simulated(out, time=time, clock=device, **options) as (recorder, _),
    ):
        yield Loop(recorder, device)


actions = st.tuples(
    st.sampled_from(["host", "launch", "gc", "compile", "mark"]), st.integers(1, 100)
)


@given(st.lists(actions, min_size=1, max_size=7), st.booleans())
def test_a_pause_costs_exactly_the_devices_idle_time(tmp_path_factory, program, in_section):
    out = tmp_path_factory.mktemp("logs")
    with loop_on_a_device(out) as loop:
        with loop.recorder.section("data") if in_section else nullcontext():
            for action, milliseconds in program:
                getattr(loop, action)(milliseconds / 1000)
        loop.recorder.step()
        loop.wait()
    result = report(out)
    phases = {name: row for name, row in result["phases"].items() if row}
    for name, idle in loop.idle.items():
        row = phases.get(name, {"seconds": 0, "device_seconds": 0})
        assert (row["seconds"], row["device_seconds"]) == approx(
            (loop.paused[name], idle), abs=1e-9
        )
    for key in "seconds", "device_seconds":
        assert sum(row[key] for row in phases.values()) == approx(result["wall_s"])
    assert not (in_section and phases["other"]["seconds"] > 1e-9)


def train(out, delay="host", seconds=0.0, steps=100, work=0.2, **options):
    """The host is delayed behind a queue of `work`, and then waits as `loss.item()` does."""
    with loop_on_a_device(out, **options) as loop:
        for _ in range(steps):
            loop.launch(0.1)
            loop.recorder.mark("forward")
            loop.launch(work)
            loop.recorder.mark("backward")
            if seconds:
                getattr(loop, delay)(seconds)
            loop.recorder.mark("fetch")
            loop.wait()
            loop.recorder.step()
    return out


@pytest.mark.parametrize(("delay", "kind"), [("host", "input"), ("gc", "gc"), ("compile",) * 2])
def test_a_delay_is_a_finding_only_when_it_starves_the_device(tmp_path, delay, kind):
    assert not report(train(tmp_path / "busy", delay, 0.29))["findings"]
    (finding,) = report(train(tmp_path / "starved", delay, 0.5))["findings"]
    assert (finding["kind"], finding["seconds"]) == (kind, approx(100 * 0.202, rel=0.02))


def test_the_steps_that_the_device_never_reached_lose_nothing(tmp_path):
    with loop_on_a_device(tmp_path) as loop:
        for _ in range(100):
            loop.host(0.1)
            loop.recorder.mark("fetch")
            loop.launch(0.15)
            loop.recorder.mark("forward")
            loop.recorder.step()
    result = report(tmp_path)
    assert (result["findings"], result["device_step_ms"]["p50"]) == ([], approx(150))


def test_collections_on_one_rank_make_no_straggler_of_it(tmp_path):
    for rank in range(2):
        with loop_on_a_device(tmp_path, rank=rank, world_size=2) as loop:
            for _ in range(100):
                loop.launch(0.01)
                loop.recorder.mark("forward")
                for _ in range(2):
                    loop.launch(0.1)
                    if rank:
                        loop.gc(0.01)
                loop.recorder.step()
                loop.wait()
    assert not report(tmp_path)["findings"]


def test_the_table_and_the_page_show_device_time(tmp_path):
    page = tmp_path / "page.html"
    output = invoke("report", train(tmp_path), "--html", page)
    rows = {line.split()[0]: line.split()[1:] for line in output.splitlines() if line.strip()}
    assert rows["phase"][:2] + rows["phase"][-2:] == ["device", "s", "host", "s"]
    assert rows["backward"] == ["20.00", "67%", "67%", "200.0", "200.0", "200.0", "0.10"]
    assert rows["other"] == ["0.00", "0%", "0%", "0.00", "0.00", "0.00", "29.80"]
    assert ">backward</td><td>20.00</td><td>67%</td>" in page.read_text()
    data = json.loads(re.search(r'application/json">(.*?)</script>', page.read_text())[1])
    means = {phase["name"]: phase["mean"][50] for phase in data["phases"]}
    assert (means["backward"], means.get("other", 0), data["first"]) == (200_000, 0, "backward")


def test_compare_names_the_phase_that_got_slower_on_the_device(tmp_path):
    runs = train(tmp_path / "a"), train(tmp_path / "b", work=0.26)
    result = invoke("compare", *runs, "--json")
    assert (result["change"], result["phases"]["backward"]) == (approx(0.2), approx([200, 260]))
