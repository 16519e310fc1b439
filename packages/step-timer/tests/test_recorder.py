import gc
import resource
import signal
import subprocess
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from step_timer import Recorder, report

from .support.simulation import PHASES, record, simulated

names = st.sampled_from(["a", "b", "é <b>"])
actions = st.recursive(
    st.tuples(st.just("mark"), names) | st.tuples(st.just("wait"), st.integers(1, 3000)),
    lambda inner: st.tuples(names, st.lists(inner, max_size=4)),
)


@given(st.lists(actions, max_size=8))
def test_every_moment_goes_to_its_section_or_the_next_mark(tmp_path_factory, program):
    out, expected, unnamed = tmp_path_factory.mktemp("logs"), Counter(), []

    def run(program, section):
        for action, argument in program:
            if action == "wait":
                time.now += argument / 1000
                if section:
                    expected[section] += argument / 1000
                else:
                    unnamed.append(argument)
            elif action == "mark":
                recorder.mark(argument)
                while unnamed and not section:
                    expected[argument] += unnamed.pop() / 1000
            else:
                with recorder.section(action):
                    run(argument, action)

    with simulated(out) as (recorder, time):
        run(program, None)
        recorder.step()
    expected["other"] = sum(unnamed) / 1000
    found = {name: row["seconds"] for name, row in report(out)["phases"].items() if row}
    assert +Counter(found) == approx(+expected)


def test_percentiles_are_numpys_and_warm_up_stands_apart(tmp_path):
    seconds = np.random.default_rng(0).uniform(0.8, 1.2, 200)
    result = report(record(tmp_path, [{"work": s} for s in [10, 5, *seconds]], {"tokens": 100}))
    assert (result["steps"], result["warmup_steps"]) == (202, 2)
    assert result["step_ms"]["p90"] == approx(1e3 * np.percentile(seconds, 90))
    assert result["phases"]["warmup"]["seconds"] == approx(13, abs=0.1)
    assert sum(row["seconds"] for row in result["phases"].values() if row) == approx(
        result["wall_s"]
    )
    assert result["rates"]["tokens"] == approx(
        {
            "total": 20_200,
            "steady_per_s": 100 / seconds.mean(),
            "end_to_end_per_s": 20_200 / (15 + seconds.sum()),
        }
    )


def test_what_was_not_measured_is_null(tmp_path):
    result = report(record(tmp_path, [{"forward": 1}] * 3))
    assert result["phases"]["forward"]["device_seconds"] is None
    assert result["phases"]["fetch"] is result["phases"]["checkpoint"] is None
    assert result["rates"]["tokens"] is result["mfu"] is None


@pytest.mark.parametrize(("peak", "mfu"), [(1000, 0.256), (100, 2.56)])
def test_mfu_counts_padding_and_warns_when_impossible(tmp_path, peak, mfu):
    counts = {"tokens": np.int64(80), "padded_tokens": 128.0}
    result = report(record(tmp_path, [{"a": 1}] * 3, counts, flops_per_token=2, peak_flops=peak))
    assert (result["mfu"], result["rates"]["tokens"]["steady_per_s"]) == approx((mfu, 80))
    assert any("impossible" in warning for warning in result["warnings"]) == (mfu > 1)


def test_the_callback_gets_flat_metrics_of_the_steps_since_its_last_call():
    calls = []
    steps = [{"work": 9}] + [{"work": 1}] * 9 + [{"work": 2, "eval": 2}] * 13
    record(None, steps, {"samples": 8}, callback=lambda *call: calls.append(call), every=10)
    assert [(step, m["step_ms"], m["samples_per_s"]) for m, step in calls] == [
        (10, 1000, 8),
        (20, 4000, 2),
        (23, 4000, 2),
    ]
    assert {type(value) for metrics, _ in calls for value in metrics.values()} == {float}


def test_a_callback_that_raises_stops_nothing(tmp_path, capsys):
    record(tmp_path, [PHASES] * 9, callback=lambda *_: 1 / 0, every=2)
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1
    assert report(tmp_path)["steps"] == 9


@pytest.mark.slow
@pytest.mark.parametrize("has_steps", [True, False])
def test_memory_is_bounded(has_steps):
    def peak(count):
        tracemalloc.start()
        for index in range(count):
            time.now += 1e-4
            recorder.mark(f"name {index}")
            if has_steps:
                recorder.step(tokens=index)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    with simulated() as (recorder, time):
        assert peak(150_000) < 3 << 20


def test_a_full_disk_stops_the_log_and_not_the_training(tmp_path, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        record(tmp_path, [PHASES] * 1000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert capsys.readouterr().err.count("cannot write") == 1
    result = report(tmp_path)
    assert 0 < result["steps"] < 1000
    assert "cut off" in result["warnings"][0]


@pytest.mark.parametrize(
    "misuse", [lambda r: r.mark([]), lambda r: r.step("x")], ids=["name", "count"]
)
def test_a_fault_is_told_once_and_raises_nothing(misuse, capsys):
    with Recorder() as recorder:
        for _ in range(3):
            misuse(recorder)
            recorder.step()
    assert capsys.readouterr().err.count("Training goes on") == 1


def test_a_forgotten_recorder_leaves_nothing_behind():
    before = len(gc.callbacks)
    Recorder().step()
    assert len(gc.callbacks) == before


@pytest.mark.parametrize("arguments", [[], ["fork"]], ids=["main process", "forked child"])
def test_it_needs_no_framework_and_closes_itself(tmp_path, arguments):
    program = f"""
import multiprocessing, sys, step_timer
def train():
    for _ in range(7):
        recorder.step()
recorder = step_timer.Recorder({str(tmp_path)!r})
if sys.argv[1:]:
    multiprocessing.get_context("fork").Process(target=train).start()
else:
    train()
assert not {{"torch", "paddle", "numpy"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    result = report(tmp_path)
    assert (result["steps"], result["finished"]) == (7, True)
