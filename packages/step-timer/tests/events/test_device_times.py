"""A recorder on a simulated device that lags behind the host."""

import numpy as np
from pytest import approx  # noqa: PT013

from step_timer import report
from step_timer._events import device_times

from ..support.simulation import Count, LaggingDevice, Time, simulated


def device_run(out, steps, lag, between=lambda step, device: None):
    """The host queues 30 ms of work in 3 ms, and may be `lag` seconds ahead."""
    device = LaggingDevice(time := Time())
    with simulated(out, time=time, clock=device) as (recorder, _):
        for step in range(steps):
            between(step, device)
            time.now += 0.002
            recorder.mark("fetch")
            for name, seconds in ("forward", 0.01), ("backward", 0.02):
                device.launch(seconds)
                time.now += 0.0005
                recorder.mark(name)
            time.now = max(time.now, device.busy_until - lag)
            recorder.step(tokens=Count(device, 7))
        time.now = device.busy_until if lag < 1e6 else time.now
    return device


def test_device_time_arrives_late_and_right(tmp_path):
    device = device_run(tmp_path, 1000, lag=0.2)
    result = report(tmp_path)
    phases = result["phases"]
    assert (phases["backward"]["seconds"], phases["backward"]["device_seconds"]) == approx(
        (0.5, 20)
    )
    assert phases["fetch"]["device_seconds"] < 0.01  # the device never waited for it
    assert result["rates"]["tokens"]["total"] == 7000
    assert not result["findings"]
    assert device.events < 250  # they are reused


def test_a_loader_that_starves_the_device_is_found(tmp_path):
    def slow_read(step, device):
        device.time.now += 0.05

    device_run(tmp_path, 100, 0.2, slow_read)
    (finding,) = report(tmp_path)["findings"]
    assert (finding["kind"], finding["seconds"]) == ("input", approx(100 * 0.023, rel=0.03))


def test_no_event_is_touched_during_graph_capture(tmp_path, capsys):
    def capture(step, device):
        device.is_capturing = 40 <= step < 80

    device_run(tmp_path, 100, 0.2, capture)
    assert (report(tmp_path)["steps"], capsys.readouterr().err) == (100, "")


def test_a_device_that_never_catches_up_costs_no_more_events(tmp_path, capsys):
    device = device_run(tmp_path, 5000, lag=1e9)
    assert device.events < 4200
    assert (report(tmp_path)["steps"], capsys.readouterr().err) == (5000, "")


def test_an_event_that_was_given_up_starts_no_interval(monkeypatch):
    monkeypatch.setattr(device_times, "MAX_IN_FLIGHT", 2)
    device = LaggingDevice(Time())
    times = device_times.DeviceTimes(device, 0)
    for seconds in 1, 2, 4, 8:
        device.launch(seconds)
        times.record()
    device.time.now = device.busy_until
    times.poll()
    assert times.seconds == approx([np.nan, np.nan, np.nan, 8], nan_ok=True)
