"""Objects that version 0.1.0 pickled still load and work."""

import copy
import pickle
from pathlib import Path

import pytest

import step_timer

from .support.simulation import Time

VERSION_1 = Path(__file__).parent / "fixtures" / "pickles-v1.pkl"
"""The release's code wrote this file. Never write it again."""


@pytest.fixture
def released():
    return pickle.loads(VERSION_1.read_bytes())


def test_the_exported_names(released):
    assert released["exports"] == {name: getattr(step_timer, name) for name in released["exports"]}


def test_the_errors(released):
    assert type(released["log_error"]) is step_timer.LogError
    assert type(released["missing_mark"]) is step_timer.MissingMarkError
    assert str(released["missing_mark"]).startswith("this step has no mark 'opt'")


def test_a_step_timer_keeps_its_marks(released):
    released["timer"].mark_value("opt", 4.0)
    assert released["timer"].profile(8)["tokens_per_s"] == 2


def test_a_closed_recorder_keeps_its_metrics(released):
    recorder = released["closed_recorder"]
    metrics = recorder.metrics()
    assert (recorder.steps, metrics["forward_ms"], metrics["checkpoint_ms"]) == (5, 1000, 2000)


@pytest.mark.parametrize("source", ["release", "pickle", "deepcopy"])
def test_a_copy_of_an_open_recorder_goes_on_counting_steps(released, source, monkeypatch):
    monkeypatch.setattr(step_timer._recorder, "perf_counter", time := Time())
    with step_timer.Recorder() as original:
        recorder = {
            "release": released["unused_recorder"],
            "pickle": pickle.loads(pickle.dumps(original)),
            "deepcopy": copy.deepcopy(original),
        }[source]
    for _ in range(5):
        time.now += 1
        with recorder.section("checkpoint"):
            time.now += 2
        recorder.mark("forward")
        recorder.step(tokens=10)
    metrics = recorder.metrics()
    assert (recorder.steps, metrics["forward_ms"], metrics["tokens_per_s"]) == (5, 1000, 10)


def test_a_collection_during_a_copy_is_only_the_originals():
    class Collects:
        def __deepcopy__(self, memo):
            buffer.end_pause("gc", 1.0, 2.0, None)

    with step_timer.Recorder() as recorder:
        buffer = recorder._buffer
        buffer.counts.append(Collects())
        duplicate = copy.deepcopy(buffer)
        buffer.counts.clear()
        assert [(1.0, 2.0) in each.pauses["gc"] for each in (buffer, duplicate)] == [True, False]


def test_the_parts_of_a_probe_on_a_class_that_cloudpickle_copied(released):
    """cloudpickle stores a probe's code, which refers to these objects by name."""
    parts = released["probe_parts"]
    assert parts["process"].tracker is None
    assert parts["without_probes"](None) is None
    assert parts["framework"].is_tracing() is False
    assert all(callable(parts[name]) for name in ("begin_forward", "begin_mode", "roots"))
