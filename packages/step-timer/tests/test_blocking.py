import sys
from itertools import accumulate
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from step_timer import MissingMarkError, StepTimer

MARKS = ["start", "fetch", "fwd", "bwd", "opt"]


def timer_with(marks):
    timer = StepTimer(enabled=True)
    for name, seconds in marks.items():
        timer.mark_value(name, seconds)
    return timer


@given(st.lists(st.floats(1e-6, 1e4), min_size=5, max_size=5), st.integers(0, 10**9))
def test_profile_is_exact(gaps, tokens):
    start, fetch, fwd, bwd, opt = times = list(accumulate(gaps))
    assert timer_with(dict(zip(MARKS, times, strict=True))).profile(tokens) == {
        "fetch_ms": (fetch - start) * 1000,
        "fwd_ms": (fwd - fetch) * 1000,
        "bwd_ms": (bwd - fwd) * 1000,
        "opt_ms": (opt - bwd) * 1000,
        "step_ms": (opt - start) * 1000,
        "tokens_per_s": tokens / (opt - start),
        "fetch_frac": ((fetch - start) * 1000) / ((opt - start) * 1000),
    }


def test_a_step_of_no_length_has_zero_rates():
    assert set(timer_with(dict.fromkeys(MARKS, 7.0)).profile(10).values()) == {0.0}


@pytest.mark.parametrize("missing", MARKS)
def test_a_missing_mark_is_named(missing):
    timer = timer_with({name: None if name == missing else 1.0 for name in MARKS})
    with pytest.raises(MissingMarkError, match=f"^this step has no mark '{missing}':"):
        timer.profile(1)


def test_disabled_it_reads_no_clock_and_keeps_no_mark():
    timer = StepTimer()
    with patch("time.perf_counter") as clock:
        timer.mark("start")
        timer.mark_value("fetch", 1.0)
        assert timer.now() is None
        assert timer.profile(1) is None
    clock.assert_not_called()
    timer.enabled = True
    with pytest.raises(KeyError, match="'start', 'fetch'"):
        timer.profile(1)


def test_reset_forgets_the_last_step():
    timer = timer_with(dict.fromkeys(MARKS, 1.0))
    timer.reset(enabled=True)
    with pytest.raises(MissingMarkError):
        timer.profile(1)
    timer.reset(enabled=False)
    assert timer.profile(1) is None


def test_each_mark_reads_the_clock_once(framework):
    timer = StepTimer(enabled=True)
    with patch("time.perf_counter", side_effect=[1.0, 2.0, 4.0, 8.0, 16.0, 32.0]):
        for name in MARKS:
            timer.mark(name)
        assert timer.profile(30)["tokens_per_s"] == 2
        assert timer.now() == 32


def test_with_no_framework_it_only_reads_the_clock():
    with patch.dict(sys.modules, torch=None, paddle=None), patch("time.perf_counter", lambda: 7.0):
        assert StepTimer(enabled=True).now() == 7.0
