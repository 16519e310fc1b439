"""`step-timer run` behaves as its program would have without it."""

import os
import signal
import subprocess
import sys
from unittest.mock import patch

import pytest

from step_timer._cli import launch, reports

from ..support.commands import STEP_TIMER, command, invoke
from ..support.simulation import PHASES, record
from ..support.stuck import running


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "program",
    [["my script.py"], ["-m", "my script"], [sys.executable, "my script.py"], ["~/my script.py"]],
    ids=["script", "module", "command", "home"],
)
def test_arguments_output_and_status_are_the_programs(tmp_path, program):
    (tmp_path / "my script.py").write_text(
        "import sys\nprint(__name__, sys.argv[1:], sys.customized, sys.path[1:])\nsys.exit(7)\n"
    )
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.customized = True\n")
    arguments = ["--out", "x", "-m", "--help", "--", "a b"]
    settings = {"PYTHONPATH": str(tmp_path), "HOME": str(tmp_path)}
    done = command("run", "--out", "logs", *program, *arguments, **settings)
    plain = subprocess.run(
        [sys.executable, "my script.py", *arguments],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stdout) == (7, plain.stdout)
    assert "no report" in done.stderr


@pytest.mark.parametrize("status", [0, 1, 2, 141, 255])
def test_every_exit_status_is_passed_on(status):
    output = invoke("run", "sh", "-c", f"exit {status}", status=status)
    assert "error:" not in output


def test_a_signal_reaches_the_program_and_ends_run_too():
    program = "import signal; print(flush=True); signal.pause()"
    line = [*STEP_TIMER, "run", sys.executable, "-c", program]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.stdout.read() == b""
    assert process.returncode == -signal.SIGTERM


COUNTS_SIGNALS = """
import signal
numbers = {signal.SIGTERM, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print(flush=True)
while True:
    print(signal.Signals(signal.sigwait(numbers)).name, flush=True)
"""


def test_a_signal_to_the_group_reaches_the_program_once(tmp_path):
    with running(tmp_path, COUNTS_SIGNALS) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGSTOP)  # so that the program has taken it before `run` sees it
        os.killpg(job.pid, signal.SIGTERM)
        assert job.stdout.readline() == "SIGTERM\n"
        job.send_signal(signal.SIGCONT)
        for _ in range(2):  # a second SIGTERM would come before the second of these
            job.send_signal(signal.SIGUSR1)
            assert job.stdout.readline() == "SIGUSR1\n"


TRAINS = """
import sys, step_timer
recorder = step_timer.Recorder("step-timer-logs")
for _ in range(int(sys.argv[1])):
    recorder.step()
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_each_of_two_jobs_in_one_folder_reports_on_itself(tmp_path):
    with running(tmp_path, TRAINS, "150") as first:
        first.stdout.readline()
        with running(tmp_path, TRAINS, "77") as second:
            assert "77 steps in" in second.communicate()[1]
        assert "150 steps in" in first.communicate()[1]


@pytest.mark.slow
def test_a_recorder_in_a_timed_program_gets_the_samplers_lines(tmp_path):
    (tmp_path / "train.py").write_text("""
import time, step_timer
with step_timer.Recorder("step-timer-logs") as recorder:
    for _ in range(12):
        time.sleep(0.1)
        recorder.mark("fetch")
        recorder.step()
""")
    invoke("run", "train.py")
    found = invoke("report", "step-timer-logs", "--json")["findings"]
    assert [f["where"][0]["line"] for f in found if f["kind"] == "input"] == [5]


@pytest.mark.parametrize("program", [[sys.executable, "-c", "raise MemoryError"], ["false"]])
def test_compare_refuses_a_run_that_crashed_in_a_used_folder(tmp_path, program):
    for name in "main", "branch":
        record(tmp_path / name, [PHASES] * 40)
    invoke("run", "--out", "branch", *program, status=1)
    assert "latest run" in invoke("compare", "main", "branch", "--fail-above=5%", status=2)


def test_how_each_process_ended_is_recorded(tmp_path):
    (tmp_path / "launch.py").write_text("""
import os, subprocess, sys
for rank, ending in enumerate(["pass", "exit(3)", "1 / 0", "import os; os.kill(os.getpid(), 9)"]):
    settings = os.environ | {"RANK": str(rank), "WORLD_SIZE": "4"}
    subprocess.run([sys.executable, "-c", ending], env=settings)
sys.exit(5)
""")
    invoke("run", "launch.py", "--lr", "1 e-3", status=5)
    result = invoke("report", "step-timer-logs", "--json")
    assert (result["command"], result["exit_status"]) == ("launch.py --lr '1 e-3'", 5)
    assert [row["ending"] for row in result["per_rank"]] == [
        "exited",
        "exit status 3",
        "ZeroDivisionError: division by zero",
        "killed by SIGKILL",
    ]
    assert "No findings, but the command failed" in invoke("report", "step-timer-logs")


def test_a_killed_program_kills_run():
    assert command("run", "sh", "-c", "kill -KILL $$").returncode == -signal.SIGKILL


def test_the_status_stands_when_the_report_cannot_be_made(monkeypatch):
    monkeypatch.setattr(reports, "print_after_run", lambda *_: 1 / 0)
    assert "no report: division by zero" in invoke("run", "sh", "-c", "exit 7", status=7)


def test_the_status_stands_when_the_report_cannot_be_shown(broken_output):
    file, _ = broken_output
    assert command("run", "sh", "-c", "exit 7", stdout=file, stderr=file).returncode == 7


def test_a_mistyped_home_folder_is_refused_before_the_program_starts(tmp_path):
    output = invoke("run", "--out", "~logs", "touch", "started", status=2)
    assert "~/logs" in output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("typed", "meant"), [("~/logs", "home/logs"), ("./~logs", "~logs")])
def test_the_folder_for_the_logs(tmp_path, monkeypatch, typed, meant):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    invoke("run", "--out", typed, "true")
    assert [path.suffix for path in (tmp_path / meant).iterdir()] == [".job"]


def test_names_in_the_report_are_text(tmp_path, monkeypatch):
    def train(_, environment, __):
        with patch.dict(os.environ, environment):
            record(tmp_path, [PHASES | {"a\x1b[2J": 0.001}] * 5, epoch=4e9)
        (tmp_path / "b\x1b[2J\n.steps").touch()
        return launch.Outcome(pid=1, status=0, was_signalled=False)

    monkeypatch.setattr(launch, "run", train)
    output = invoke("run", "--out", tmp_path, "true")
    assert "\x1b" not in output
    assert r"a\x1b[2J" in output
    assert r"b\x1b[2J\n.steps" in output


def test_names_in_the_lack_of_a_report_are_text(tmp_path):
    (tmp_path / "b\x1b[2J\n.steps").touch()
    assert r"b\x1b[2J\n.steps was left out" in invoke("run", "--out", tmp_path, "true")
