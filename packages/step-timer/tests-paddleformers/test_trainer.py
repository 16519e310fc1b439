"""PaddleFormers' trainer, unedited. This needs the environment of `nox -s paddleformers`."""

import json
import subprocess
import sys
from pathlib import Path

import step_timer

PROGRAM = Path(__file__).with_name("train.py")


def test_the_report_agrees_with_the_programs_own_counts_and_clock(tmp_path):
    command = [sys.executable, "-m", "step_timer", "run", "--out", "logs", PROGRAM]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "cannot time" not in done.stderr
    truth, report = (
        json.loads((tmp_path / "truth.json").read_text()),
        step_timer.report(tmp_path / "logs"),
    )
    assert (report["steps"], report["warnings"]) == (truth["steps"], [])
    assert {name: report["rates"][name]["total"] for name in truth["counts"]} == truth["counts"]
    for name in "fetch", "forward", "backward", "optimizer", "evaluation", "checkpoint":
        assert report["phases"][name]["seconds"] > 0
    # Both measure the same calls, so a busy machine moves them together.
    line = next(entry for entry in report["hotspots"] if entry["function"] == "Upload.on_step_end")
    assert line["line"] == truth["line"]
    assert 0.5 < line["seconds"] / truth["seconds"] < 1.5
