"""A job that hangs is announced while it hangs, is left running, and is reported afterwards."""

import os
import signal
import sys

import pytest

from step_timer import report
from step_timer._cli import watch

from ..support.programs import line_of
from ..support.stuck import announcement, running

pytestmark = pytest.mark.slow

PROGRAM = """
import ctypes, os, sys, step_timer
how = sys.argv[1]
if how == "auto":
    step_timer.auto(hang_after=1)

def upload():
    if how == "gil":
        ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)  # gil
    else:
        os.read(0, 1)  # blocks

if how != "startup":
    recorder = step_timer.Recorder("step-timer-logs")
    for step in range(20):
        recorder.step()
    recorder.metrics()
upload()
print("went on")
"""


@pytest.mark.parametrize("how", ["training", "startup", "gil", "auto"])
def test_a_hang_names_its_line_live_and_after_the_job_is_killed(tmp_path, how):
    logs = tmp_path / "step-timer-logs"
    with running(
        tmp_path, PROGRAM, how, **{"command": [sys.executable]} if how == "auto" else {}
    ) as job:
        line = line_of(tmp_path / "train.py", "gil" if how == "gil" else "blocks")
        said = announcement(job, f"train.py:{line} in upload")
        assert ("holds the GIL" in said) == (how == "gil")
        live = next(watch.follow(logs, 0))
        assert job.poll() is None
        job.terminate()
        job.wait()
    for result in live, report(logs):
        (finding,) = result["findings"]
        assert (finding["kind"], finding["where"][0]["line"]) == ("hang", line)
        assert result["steps"] == (0 if how == "startup" else 20)
    assert result["exit_status"] == (None if how == "auto" else -signal.SIGTERM)


@pytest.mark.parametrize("how", ["training", "gil"])
def test_a_job_that_goes_on_is_unharmed_and_has_no_hang(tmp_path, how):
    with running(tmp_path, PROGRAM, how) as job:
        announcement(job, "in upload")
        output, _ = job.communicate("\n")
    assert (job.returncode, output) == (0, "went on\n")
    kinds = [finding["kind"] for finding in report(tmp_path / "step-timer-logs")["findings"]]
    assert "hang" not in kinds
    assert not list(tmp_path.glob("*/*.stuck"))


def test_a_suspended_job_is_sent_no_signal(tmp_path):
    from step_timer._runs import gil, selection

    with running(tmp_path, PROGRAM, "startup") as job:
        announcement(job, "in upload")
        (log,) = selection.find(tmp_path / "step-timer-logs").logs
        assert gil._running_sampler(log)
        os.killpg(job.pid, signal.SIGSTOP)
        os.waitpid(job.pid, os.WUNTRACED)
        while gil._running_sampler(log):  # until the signal has reached the program too
            pass
        log.ended -= 100
        gil.add_stops([log])
        assert (log.stop.holds_gil, gil._read(log)[2]) == (False, "")
