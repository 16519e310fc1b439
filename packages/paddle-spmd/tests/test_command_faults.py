"""A command that cannot finish never exits as a pass or a finding, and prints names as text."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from paddle_spmd._cli import app, demo

PLAN = str(Path(__file__).with_name("fixtures") / "plan-v1.json")
MODEL_COMMANDS = "explain", "check", "plan"
COMMANDS = {
    **{name: [name, PLAN] for name in MODEL_COMMANDS},
    "rule": ["rule", "relu", "8x8:dp,-"],
    "audit": ["audit", "p_norm", "--cases=3", "--markdown"],
    "demo": ["demo"],
}
EACH_COMMAND = [
    pytest.param(name, marks=[pytest.mark.slow] if name == "audit" else []) for name in COMMANDS
]
NO_USER = "~paddle-spmd-no-such-user"
needs_dev_full = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "home").mkdir()
    return tmp_path


@pytest.fixture(autouse=True)
def instant_demo(monkeypatch):
    """The demo's search takes seconds, and these tests are only about printing its result."""
    best = {"seconds": 1, "memory_bytes": 1}
    result = {"layers": 2, "ops": 9, "mesh": {"dp": 2}, "plans": {}, "best": best, "hazards": []}
    result["tuned"] = best | {"layout": "dp=2", "mfu": 0.5}
    monkeypatch.setattr(demo, "run", lambda announce: result)


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def run_into(path_or_descriptor, arguments, monkeypatch):
    """Run the command with a real file as standard output, and return its exit status."""
    with open(path_or_descriptor, "w") as output, monkeypatch.context() as patch:  # noqa: PTH123
        patch.setattr(sys, "stdout", output)
        with pytest.raises(SystemExit) as stop:
            app(arguments)
    return stop.value.code


def assert_refused(result, message):
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("name", EACH_COMMAND)
def test_a_closed_pipe_exits_141_in_silence(name, monkeypatch, capsys):
    reading, writing = os.pipe()
    os.close(reading)
    assert run_into(writing, COMMANDS[name], monkeypatch) == 141
    assert "error" not in capsys.readouterr().err.lower()


@needs_dev_full
@pytest.mark.parametrize("name", EACH_COMMAND)
def test_a_full_disk_exits_2(name, monkeypatch, capsys):
    assert run_into("/dev/full", COMMANDS[name], monkeypatch) == 2
    errors = capsys.readouterr().err
    assert "No space left" in errors
    assert "Traceback" not in errors


@needs_dev_full
@pytest.mark.parametrize(
    ("name", "option"), [*((name, "--html") for name in MODEL_COMMANDS), ("plan", "--output")]
)
def test_a_file_on_a_full_disk_is_named(name, option):
    assert_refused(run(name, PLAN, option, "/dev/full"), "No space left on device: '/dev/full'")


@pytest.mark.parametrize("name", MODEL_COMMANDS)
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param([f"{NO_USER}/plan.json"], id="plan"),
        pytest.param([f"{NO_USER}/model.py:build", "--mesh=mp=2"], id="factory"),
        pytest.param([PLAN, f"--shardings={NO_USER}/tp.toml"], id="shardings"),
        pytest.param([PLAN, f"--html={NO_USER}.html"], id="html"),
    ],
)
def test_a_mistyped_home_folder_is_refused(name, arguments, folder):
    assert_refused(run(name, *arguments), "who does not exist")
    assert [path.name for path in folder.iterdir()] == ["home"]


def test_a_mistyped_home_folder_is_refused_for_the_output():
    assert_refused(run("plan", PLAN, f"--output={NO_USER}/p.json"), "who does not exist")


def test_the_home_folder_is_expanded_in_every_path(folder):
    (folder / "home/tp.toml").write_text('x = ["dp", "-", "-"]')
    assert run("plan", PLAN, "--shardings=~/tp.toml", "--output=~/p.json").exit_code == 0
    assert run("explain", "~/p.json", "--html=~/p.html").exit_code == 0
    assert (folder / "home/p.html").is_file()


def test_a_leading_dot_keeps_a_tilde_as_it_is(folder):
    assert run("explain", PLAN, "--html=./~page.html").exit_code == 0
    assert (folder / "~page.html").is_file()


EXITS = {
    "import": "import sys\nsys.exit({})",
    "factory": "import sys\ndef build(): sys.exit({})",
    "forward": "import sys, paddle\nstop = lambda: sys.exit({})\n"
    "class build(paddle.nn.Layer):\n    def forward(self, x): stop()",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_COMMANDS)
@pytest.mark.parametrize("status", [0, 1])
@pytest.mark.parametrize("place", EXITS)
def test_a_model_that_exits_is_neither_a_pass_nor_a_finding(name, status, place, folder):
    (folder / "model.py").write_text(EXITS[place].format(status))
    result = run(name, "model.py:build", "--mesh=mp=2", "--input=4x4")
    assert_refused(result, f"called sys.exit({status})")
    assert "model.py:2" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "model", "message"),
    [
        ("build = 3", "model.py:build", "model.py has no function or class 'build'"),
        ("", "json:absent.build", "json has no function or class 'absent.build'"),
        ("import os\nos.absent", "model.py:build", "no attribute 'absent' (at model.py:2)"),
    ],
)
def test_a_missing_factory_is_told_from_the_models_own_error(source, model, message, folder):
    (folder / "model.py").write_text(source)
    assert_refused(run("check", model, "--mesh=mp=2"), message)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["my-net:Nets.build", " my-net : Nets.build", "my-net.py:Nets.build"]
)
def test_each_released_spelling_of_a_factory_is_found(model, folder):
    (folder / "my-net.py").write_text("import paddle\nclass Nets:\n    build = paddle.nn.ReLU")
    result = run("check", model, "--mesh=mp=2", "--input=4x4")
    sys.modules.pop("my-net", None)
    assert result.exit_code == 0, result.stderr


NAME = "a\x1b[2J\x9b\nerror: b"


@pytest.mark.parametrize("name", MODEL_COMMANDS)
def test_names_from_a_file_are_printed_as_text(name, folder):
    text = Path(PLAN).read_text().replace('"0"', json.dumps(NAME))
    (folder / "p.json").write_text(text.replace('"0.', json.dumps(NAME)[:-1] + "."))
    # These need a reduce-scatter in that layer, which is a hazard on a CPU.
    (folder / "tp.toml").write_text('"a*.weight" = ["mp", "-"]\n"a*.bias" = ["mp"]')
    cluster = "cpu" if name == "check" else "a100"
    result = run(name, "p.json", "--shardings=tp.toml", "--cluster", cluster)
    assert result.exit_code in (0, 1), result.stderr
    assert not {"\x1b", "\x9b"} & set(result.output)
    assert "\nerror" not in result.output
    if name == "plan":
        pasted = result.stdout.split("\n\n")[0].partition("\n")[2]
        assert f"{NAME}.weight" in tomllib.loads(pasted)
    else:
        assert r"a\x1b[2J\x9b\nerror: b" in result.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(["rule", "relu\x1b[2J", "8"], id="rule"),
        pytest.param(["rule", "relu", "8:dp+\x1b[2J"], id="tensor"),
        pytest.param(["explain", PLAN, "--html=\x1b[2J/a.html"], id="path"),
    ],
)
def test_names_in_errors_are_printed_as_text(arguments):
    result = run(*arguments)
    assert_refused(result, r"\x1b[2J")
    assert "\x1b" not in result.stderr


def test_help_and_version_import_no_heavy_library():
    script = f"""
import sys
from paddle_spmd._cli import app
for arguments in ["--help"], ["--version"], *([name, "--help"] for name in {list(COMMANDS)}):
    assert app(arguments, standalone_mode=False) == 0
print(sorted(sys.modules.keys() & {{"highspy", "msgspec", "numpy", "paddle"}}), file=sys.stderr)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "[]\n")
