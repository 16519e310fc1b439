import subprocess

import pytest
from rich.console import Console

from step_timer._cli import watch

from ..support.commands import STEP_TIMER, invoke
from ..support.simulation import PHASES, record, simulated


def test_it_waits_for_a_run_and_follows_it_to_its_end(tmp_path):
    updates = watch.follow(tmp_path / "logs", 0)
    assert next(updates).startswith("Waiting")
    with simulated(tmp_path / "logs") as (recorder, time):
        for step in 1, 2:
            time.now += 5
            recorder.step()
            assert next(updates)["steps"] == step
    assert [update["finished"] for update in updates] == [True]
    assert "2 steps in 10.0 s" in invoke("watch", tmp_path / "logs")
    assert invoke("watch", tmp_path / "logs", "--json")["steps"] == 2


@pytest.mark.parametrize("options", [[], ["--json"]], ids=["text", "json"])
def test_a_closed_pipe_ends_it_while_there_is_nothing_to_write(tmp_path, options):
    line = [*STEP_TIMER, "watch", tmp_path, "--interval=3600", *options]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            assert process.stdout.readline().startswith(b"Waiting")
            process.stdout.close()
            assert process.wait(timeout=200) == 141
        finally:
            process.kill()


@pytest.mark.parametrize("is_terminal", [False, True], ids=["pipe", "terminal"])
def test_names_in_a_report_are_text(tmp_path, monkeypatch, is_terminal):
    monkeypatch.setattr(Console, "is_terminal", is_terminal)
    record(tmp_path, [PHASES | {"a\x1b]0;": 0.001}] * 5)
    (tmp_path / "b\x1b]0;.steps").touch()
    output = invoke("watch", tmp_path)
    assert "\x1b]" not in output
    assert r"a\x1b]0;" in output
    assert r"b\x1b]0;.steps" in output


def test_names_are_text_while_it_waits(tmp_path):
    (tmp_path / "b\x1b[2J\n.steps").touch()
    assert r"b\x1b[2J\n.steps was left out" in next(watch.follow(tmp_path, 0))
