import json
import sys
import time
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from step_timer import _cli, _recorder
from step_timer._cli import demo as demo_module
from step_timer._events import buffer
from step_timer._sampling.sampler import Sampler

from ..support import clock


@pytest.fixture(autouse=True)
def _simulated_clock(monkeypatch):
    monkeypatch.setattr(demo_module, "time", clock)
    monkeypatch.setattr(_recorder, "perf_counter", clock.tick)
    monkeypatch.setattr(buffer, "perf_counter", clock.read)


def demo(*arguments):
    return CliRunner().invoke(_cli.app, ["demo", "--steps=5", *arguments])


@pytest.mark.slow
def test_the_demo_trains_and_accounts_for_the_whole_step(framework_name):
    result = json.loads(demo("--json", f"--framework={framework_name}").stdout)
    assert result["steps"] == 5
    assert result["last_loss"] < result["first_loss"]
    assert sum(result["phases_ms"].values()) == pytest.approx(result["step_ms"])


def test_with_no_framework_the_demo_trains_in_plain_python(monkeypatch):
    monkeypatch.setattr(_cli, "find_spec", lambda name: None)
    result = json.loads(demo("--json").stdout)
    assert result["framework"] == "python"
    assert result["last_loss"] < result["first_loss"]
    assert "backward" in demo().stdout


def test_the_demo_finds_its_slow_loader():
    report = json.loads(demo("--json", "--framework=python", "--steps=20").stdout)["report"]
    assert [finding["kind"] for finding in report["findings"]] == ["input"]
    assert report["rates"]["tokens"]["total"] == 20 * 16 * 64


def test_the_demo_names_the_line_that_waits(monkeypatch):
    def sleep(seconds):
        """Pass the time once the sampler has seen this line."""
        seen = len(samples)
        while len(samples) < seen + 2 and _recorder._open_recorders:
            time.sleep(0.001)
        clock.sleep(seconds)

    samples, sample = [], Sampler.sample
    monkeypatch.setattr(Sampler, "sample", lambda *args: samples.append(sample(*args)))
    monkeypatch.setattr(demo_module, "time", SimpleNamespace(sleep=sleep))
    top = json.loads(demo("--json", "--framework=python").stdout)["report"]["hotspots"][0]
    assert top["function"] == sleep.__name__


def test_a_missing_framework_is_bad_input(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", None)
    result = demo("--framework=paddle")
    assert result.exit_code == 2
    assert "paddlepaddle-gpu" in result.stderr
