"""A command that cannot finish never exits as a pass or a finding, and names are only text."""

import json
import os
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
from awscrt.checksums import crc64nvme
from safetensors.torch import save_file
from typer.testing import CliRunner

from tensor_registry import save
from tensor_registry._cli import app, demo

NAME = "w\x1b[2J\nforged"
ESCAPED = r"w\x1b[2J\nforged"
MODEL = f"""
import sys, torch

def build():
    model = torch.nn.Linear(1, 1)
    vars(model)[{NAME!r}] = torch.ones(1)
    return model

def with_a_float():
    model = torch.nn.Linear(1, 1)
    vars(model)[{NAME!r}] = 0.5
    return model

def exits():
    sys.exit(0)

def with_a_hook(action):
    model = torch.nn.Linear(1, 1)
    model.register_state_dict_pre_hook(lambda *_: action())
    return model

exits_in_a_hook = with_a_hook(lambda: sys.exit(1))
raises_in_a_hook = with_a_hook(lambda: 1 / 0)
prints_in_a_hook = with_a_hook(lambda: print("hello"))
"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(demo, "find_spec", lambda name: None)  # the demo is quicker without torchao
    save_file({NAME: torch.zeros(1)}, "a")
    save_file({NAME: torch.ones(1)}, "b")
    Path("model.py").write_text(MODEL)
    Path("script.py").write_text("import sys\nsys.exit(1)\n")


def run(line):
    return CliRunner(env={"COLUMNS": "500"}).invoke(app, line.split())


def closed_pipe():
    read_end, write_end = os.pipe()
    os.close(read_end)
    return os.fdopen(write_end, "w")


def full_disk():
    return Path("/dev/full").open("w")


@pytest.mark.parametrize(("open_output", "status"), [(closed_pipe, 141), (full_disk, 2)])
@pytest.mark.parametrize("flags", ["", "--json"], ids=["text", "json"])
@pytest.mark.parametrize(
    "line", ["audit model.py:build", "diff a a", "diff a b", "verify a", "digest a", "demo"]
)
def test_output_that_cannot_be_written(line, flags, open_output, status, capsys):
    with open_output() as output, redirect_stdout(output), pytest.raises(SystemExit) as stop:
        app(f"{line} {flags}".split())
    errors = capsys.readouterr().err
    assert stop.value.code == status
    assert ("No space left" in errors) == (open_output is full_disk)
    assert "Traceback" not in errors


@pytest.mark.parametrize(
    "line",
    [
        "audit ~modles/net.py:build",
        "audit ~modles/llama",
        "diff ~modles/a a",
        "diff a ~modles/a",
        "verify ~modles/a",
        "verify a --against ~modles/good.json",
        "digest ~modles/a",
    ],
)
def test_a_mistyped_home_folder(line):
    result = run(line)
    assert result.exit_code == 2
    assert "Write ~/modles/" in result.stderr


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("script.py:build", "script.py:2 called sys.exit(1)"),
        ("script:build", "script.py:2 called sys.exit(1)"),
        ("model.py:exits", "called sys.exit(0)"),
        ("model.py:exits_in_a_hook", "called sys.exit(1)"),
        ("model.py:raises_in_a_hook", "state_dict() raised ZeroDivisionError"),
        ("model.py:missing", "AttributeError"),
    ],
)
def test_a_model_that_exits_or_raises(name, cause):
    result = run(f"audit {name}")
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_a_models_prints_stay_out_of_the_result():
    assert json.loads(run("audit model.py:prints_in_a_hook --json").stdout)["missed"] == {}


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("audit model.py:build", 0),
        ("audit model.py:with_a_float", 0),
        ("diff a b", 1),
        ("verify a --against b", 1),
        ("digest a", 0),
    ],
)
def test_a_name_is_shown_as_text_on_one_line(line, status):
    result = run(line)
    assert result.exit_code == status
    assert ESCAPED in result.stdout
    assert "\x1b" not in result.output


def test_a_name_in_an_error_is_shown_as_text():
    model = torch.nn.Module()
    vars(model)[NAME] = torch.ones(1)
    save(model, "saved")
    Path("saved").write_bytes(Path("saved").read_bytes()[:-1] + b"x")
    result = run("digest saved")
    assert result.exit_code == 2
    assert f"{ESCAPED}: has digest" in result.stderr


def test_digests_cover_the_real_name_and_json_keeps_it():
    line, summary = run("digest a").stdout.splitlines()
    real_line = line.replace(ESCAPED, NAME) + "\n"
    assert summary.startswith(f"{crc64nvme(real_line.encode()):016x}")
    assert list(json.loads(run("digest a --json").stdout)["tensors"]) == [NAME]


def test_help_imports_no_heavy_library():
    program = """
import sys
from tensor_registry._cli import app
subcommands = [[command.name, "--help"] for command in app.registered_commands]
for words in [["--version"], ["--help"], *subcommands]:
    assert app(words, standalone_mode=False) == 0
assert not {"torch", "numpy", "awscrt", "msgspec", "transformers"} & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
