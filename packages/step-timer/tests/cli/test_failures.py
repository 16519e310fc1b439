"""A command that cannot finish names the cause, and exits as neither a pass nor a finding."""

import subprocess
import sys
from contextlib import redirect_stdout

import pytest

from step_timer._cli import app

from ..support.commands import command, invoke
from ..support.simulation import PHASES, record


@pytest.fixture
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record(tmp_path / "short", [PHASES] * 3)
    record(tmp_path / "slow", [PHASES | {"a\x1b[2J": 0.1}] * 20)
    return record(tmp_path / "logs", [PHASES] * 20)


BAD_INPUT = {
    "report nowhere": "No such file",
    "report .": "no readable log. Try ",
    "report logs --html no/page.html": "cannot write",
    "report logs --html /dev/full": "No space left",
    "report logs --trace /dev/full": "No space left",
    "report logs --peak-flops -1": "--peak-flops is a positive",
    "report logs --trace-steps 9:1": "first and last",
    "report ~logs": "Write ~/logs",
    "report logs --html ~logs/page.html": "Write ~/logs/page.html",
    "report logs --trace ~logs/trace.json": "Write ~/logs/trace.json",
    "watch ~logs": "Write ~/logs",
    "watch logs --interval nan": "--interval",
    "compare short short": "Run for longer",
    "compare logs logs --fail-above 0.05": "such as 5%",
    "compare ~logs logs": "Write ~/logs",
    "compare logs ~logs": "Write ~/logs",
    "run --hang-after 0 true": "--hang-after is a positive",
    "run": "name a program",
    "run no_such.py": "neither a script nor a command",
    "run ~code/train.py": "Write ~/code/train.py",
}


@pytest.mark.parametrize("line", BAD_INPUT)
def test_bad_input(logs, line):
    output = invoke(*line.split(), status=2)
    assert BAD_INPUT[line] in output
    assert "Traceback" not in output


def test_a_dot_makes_a_tilde_part_of_the_name(logs):
    logs.rename("~")
    invoke("report", "./~", "--html", "./~page.html")
    assert logs.with_name("~page.html").is_file()


@pytest.mark.parametrize(
    "line",
    [
        "report logs",
        "report logs --json",
        "watch logs",
        "watch logs --json",
        "compare logs slow --fail-above 5%",
        "demo --framework python --steps 1",
    ],
)
def test_output_that_cannot_be_written(logs, broken_output, line, capsys):
    file, status = broken_output
    with redirect_stdout(file), pytest.raises(SystemExit) as caught:
        app(line.split())
    assert caught.value.code == status
    assert "Traceback" not in capsys.readouterr().err


def test_the_status_survives_the_interpreters_last_flush(logs, broken_output):
    file, status = broken_output
    done = command("report", logs, stdout=file)
    assert done.returncode == status
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("line", ["report slow", "compare logs slow"])
def test_a_phases_name_is_text(logs, line):
    output = invoke(*line.split())
    assert r"a\x1b[2J" in output
    assert "\x1b" not in output


def test_a_files_name_in_an_error_is_text(tmp_path):
    (tmp_path / "a\x1b[2J\nb.steps").touch()
    assert r"a\x1b[2J\nb.steps was left out" in invoke("report", tmp_path, status=2)


def test_help_loads_no_framework_and_no_numpy():
    program = """
import sys, typer
from step_timer._cli import app
app(["--version"], standalone_mode=False)
app(["--help"], standalone_mode=False)
for name in typer.main.get_command(app).commands:
    app([name, "--help"], standalone_mode=False)
print(sorted({"torch", "paddle", "numpy"} & set(sys.modules)))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.count("Usage") == 6
    assert output.endswith("[]\n")
