"""What the five commands promise alike. Each package's own tests cover its subcommands."""

import errno
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import pytest
from docs_reference import PACKAGES, command_of

each_package = pytest.mark.parametrize("package", PACKAGES)

# A command on the shared shell, whose subcommand runs the Python statement that it is given.
TOY = """
import sys, warnings
import typer
from rich.text import Text
from step_timer._cli import shell

app = shell.make_app("step-timer", "A toy.")
NAME = "a\\x1b[2J\\x9b\\r\\u202e\\ud800z"

@app.command()
def run(statement: str) -> None:
    exec(statement)

app()
"""
ESCAPED_NAME = r"a\x1b[2J\x9b\r\u202e\ud800z"
PRINTERS = {
    "echo": "shell.echo(NAME)",
    "string": "shell.emit({}, lambda _: [NAME], as_json=False)",
    "table": "shell.emit({}, lambda _: [shell.table('t', ['h'], [[NAME]])], as_json=False)",
    "json": "shell.emit({'name': NAME}, list, as_json=True)",
}


def run(*command, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    # Users' output is buffered, so that a write may fail only when it is flushed.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    return subprocess.run(command, text=True, check=False, env=environment, **streams)


def script(package, *arguments, **streams):
    return run(Path(sys.executable).with_name(package), *arguments, **streams)


def toy(statement, **streams):
    return run(sys.executable, "-c", TOY, "run", statement, **streams)


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


@pytest.fixture
def full_disk():
    with Path("/dev/full").open("w") as file:
        yield file


@each_package
def test_help_has_an_example_and_imports_no_framework(package):
    program = f"""
import sys
from {package.replace("-", "_")}._cli import app
for words in [["--version"], ["--help"], *([name, "--help"] for name in sys.argv[1:])]:
    assert app(words, standalone_mode=False) == 0
print(*sys.modules, file=sys.stderr)
"""
    subcommands = command_of(package).commands
    result = run(sys.executable, "-c", program, *subcommands)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(f"Example: {package} ") == 1 + len(subcommands)
    assert not {"paddle", "torch", "transformers"}.intersection(result.stderr.split())


@each_package
def test_it_runs_as_a_module(package):
    result = run(sys.executable, "-m", package.replace("-", "_"), "--version")
    assert result.stdout == f"{package} {version(package)}\n"


@each_package
def test_a_mistake_exits_2_without_a_traceback(package):
    result = script(package, "demo", "--jsno")
    assert (result.returncode, result.stdout) == (2, "")
    assert "jsno" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
@each_package
def test_the_demo_prints_json_alone_and_its_progress_apart(package):
    result = script(package, "demo", "--json")
    assert result.returncode == 0, result.stderr
    assert isinstance(json.loads(result.stdout), dict)
    assert result.stderr
    assert "Traceback" not in result.stderr


@each_package
def test_help_into_a_closed_pipe_exits_141(package, closed_pipe):
    result = script(package, "--help", stdout=closed_pipe)
    assert (result.returncode, result.stderr) == (141, "")


@pytest.mark.parametrize("printer", PRINTERS)
def test_a_finding_into_a_closed_pipe_exits_141(printer, closed_pipe):
    result = toy(f"{PRINTERS[printer]}; raise typer.Exit(1)", stdout=closed_pipe)
    assert (result.returncode, result.stderr) == (141, "")


@pytest.mark.parametrize("statement", [*PRINTERS.values(), "print(1)"], ids=[*PRINTERS, "print"])
def test_a_result_onto_a_full_disk_exits_2(statement, full_disk):
    result = toy(statement, stdout=full_disk)
    message = f"error: cannot write to standard output: {os.strerror(errno.ENOSPC)}.\n"
    assert (result.returncode, result.stderr) == (2, message)


@pytest.mark.parametrize("printer", PRINTERS)
def test_a_result_with_no_standard_output_exits_2(printer):
    result = toy(PRINTERS[printer], preexec_fn=lambda: os.close(1))
    assert result.returncode == 2
    assert result.stderr == "error: cannot write to standard output: it is closed.\n"


@pytest.mark.parametrize(("ending", "status"), [("shell.echo('ok')", 0), ("shell.refuse('no')", 2)])
def test_lost_progress_does_not_change_the_status(ending, status, full_disk):
    statement = f"with shell.progress() as announce: announce('Working'); {ending}"
    assert toy(statement, stderr=full_disk).returncode == status


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("sys.exit()", "<string>:1 called sys.exit(None)"),
        ("sys.exit(1)", "<string>:1 called sys.exit(1)"),
        ("open('/missing/file')", "/missing/file"),
        ("shell.expand_path('~logs/x.html')", "Write ~/logs/x.html"),
    ],
)
def test_a_failure_exits_2_and_names_its_cause(statement, cause):
    result = toy(statement)
    assert result.returncode == 2
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("error", ["KeyError", "EOFError"])
def test_a_bug_exits_2_with_its_traceback(error):
    result = toy(f"raise {error}")
    assert result.returncode == 2
    assert error in result.stderr


def test_a_file_whose_name_starts_with_a_tilde_is_found(tmp_path):
    (tmp_path / "~logs").mkdir()
    assert toy("shell.echo(shell.expand_path('~logs/x'))", cwd=tmp_path).stdout == "~logs/x\n"


@pytest.mark.parametrize(
    "statement",
    [
        pytest.param(PRINTERS["echo"], id="echo"),
        pytest.param(PRINTERS["string"], id="string"),
        pytest.param(PRINTERS["table"], id="table"),
        pytest.param("shell.refuse(NAME)", id="refusal"),
        pytest.param("warnings.warn(NAME)", id="warning"),
        pytest.param("raise ValueError(NAME)", id="traceback"),
        pytest.param("with shell.progress() as announce: announce(NAME)", id="progress"),
    ],
)
def test_a_name_reaches_a_terminal_as_text(statement):
    assert ESCAPED_NAME in on_a_terminal(statement)


def test_styled_text_keeps_its_colour_and_loses_its_escape_codes():
    shown = on_a_terminal("shell.console().print(Text('a\\x1b[2J', style='red'))")
    assert "\x1b[31ma\\x1b[2J" in shown


def on_a_terminal(statement):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", TOY, "run", statement]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env={"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # the terminal has closed
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    return shown.decode()
