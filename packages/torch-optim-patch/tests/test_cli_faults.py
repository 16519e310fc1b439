"""A command that cannot finish never exits as a pass or a finding, and shows no traceback."""

import os
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import torch_optim_patch
from torch_optim_patch._cli import app, check, demo
from torch_optim_patch._trial.ranks import run_ranks

from .test_cli import invoke
from .trials import quick_only

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

CLEAR_SCREEN = "\x1b[2J"


@pytest.fixture(autouse=True)
def restore_the_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def assert_refused(done, message):
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def save_checkpoint(folder, name="layer", key="optimizer"):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2)})
    optimizer = torch_optim_patch.patch(torch.optim.AdamW(model.parameters()))
    dcp.save({key: get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder)
    return folder


@pytest.fixture(params=["check", "demo", "inspect"])
def passing_command(request, monkeypatch, tmp_path):
    """The words of a subcommand that passes, with results in place of its trials on ranks."""
    if request.param == "inspect":
        return ["inspect", str(save_checkpoint(tmp_path))]
    if request.param == "demo":
        measured = {"error_by_ranks": {"2": 0, "3": 0}, "failure": None}
        monkeypatch.setattr(demo, "_measure", lambda trial: measured)
        return ["demo"]
    row = {stage: {"error": 0, "failure": None, "ok": True} for stage in check.STAGES}
    result = {"optimizer": "SGD", "shapes": [(2,)], "dtype": "float32", "world_sizes": (2, 3)}
    result |= {"gather": False, "unpatched": row, "patched": row}
    monkeypatch.setattr(check, "run", lambda *_: result)
    return ["check", "torch.optim:SGD"]


def exit_status(words, output):
    with redirect_stdout(output), pytest.raises(SystemExit) as stop:
        app(words)
    return stop.value.code


@pytest.mark.parametrize("flags", [[], ["--json"]], ids=["table", "json"])
def test_a_closed_pipe_exits_141(passing_command, flags, capsys):
    assert invoke(*passing_command, *flags).exit_code == 0
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe:
        assert exit_status(passing_command + flags, pipe) == 141
    assert "Traceback" not in capsys.readouterr().err


@pytest.mark.parametrize("flags", [[], ["--json"]], ids=["table", "json"])
def test_output_to_a_full_disk_exits_2(passing_command, flags, capsys):
    with Path("/dev/full").open("w") as full_disk:
        assert exit_status(passing_command + flags, full_disk) == 2
    errors = capsys.readouterr().err
    assert "No space left on device" in errors
    assert "Traceback" not in errors


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(["inspect", "~no-such-user/step-1"], id="inspect"),
        pytest.param(["check", "~no-such-user/optim.py:Mine"], id="check"),
        pytest.param(["check", "torch.optim:SGD", "--model", "~no-such-user/m.py:f"], id="model"),
    ],
)
def test_a_mistyped_home_folder_is_refused(words):
    assert_refused(invoke(*words), "a user no-such-user, who does not exist")


@pytest.mark.parametrize("status", [0, 1])
@pytest.mark.parametrize(
    "source", ["sys.exit({})", "build = lambda: sys.exit({})"], ids=["import", "call"]
)
def test_a_model_file_that_exits_is_refused(tmp_path, source, status):
    (tmp_path / "model.py").write_text("import sys\n" + source.format(status))
    done = invoke("check", "torch.optim:SGD", "--model", f"{tmp_path}/model.py:build")
    assert_refused(done, f"called sys.exit({status})")


SAVES_BY = """
import sys, torch
class Mine(torch.optim.SGD):
    def state_dict(self):
        {}
"""


@pytest.mark.parametrize(
    ("source", "message"),
    [
        pytest.param("import sys; sys.exit(0)", "called sys.exit(0)", id="exits on import"),
        pytest.param(
            SAVES_BY.format("sys.exit(0)"),
            "called sys.exit in the save stage",
            id="exits in a stage",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            SAVES_BY.format("open('/dev/full', 'wb', buffering=0).write(b'state')"),
            "is full. Free some space, or set TMPDIR",
            id="fills the disk",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_trial_that_cannot_finish_is_not_a_finding(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    done = invoke("check", f"{tmp_path}/mine.py:Mine", "--shapes", "2", "--world-sizes", "1,1")
    assert_refused(done, message)


def test_torch_save_on_a_full_disk_is_recognized():
    with pytest.raises(OSError, match="is full"):
        run_ranks(1, torch.save, [0.5] * 100_000, "/dev/full")


@pytest.mark.parametrize("flags", [[], ["--json"]], ids=["table", "json"])
def test_inspect_prints_a_checkpoints_names_as_text(tmp_path, flags):
    name = f"w{CLEAR_SCREEN}\nFinding: forged"
    done = invoke("inspect", save_checkpoint(tmp_path, name=name, key=f"o{CLEAR_SCREEN}"), *flags)
    assert done.exit_code == 0
    assert "\x1b" not in done.stdout
    assert "\nFinding" not in done.stdout
    assert ("w\\u001b[2J" if flags else "w\\x1b[2J") in done.stdout


def test_check_prints_a_users_error_as_text(tmp_path):
    (tmp_path / "model.py").write_text(f"raise RuntimeError({CLEAR_SCREEN!r})")
    done = invoke("check", "torch.optim:SGD", "--model", f"{tmp_path}/model.py:build")
    assert_refused(done, "\\x1b[2J")
    assert "\x1b" not in done.stderr


@pytest.mark.parametrize(
    "line",
    quick_only(
        ["--help"], ["--help", "--version", "check --help", "demo --help", "inspect --help"]
    ),
)
def test_help_imports_no_heavy_library(line):
    command = [sys.executable, "-X", "importtime", "-m", "torch_optim_patch", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy"}


def test_the_lazy_exports_are_listed_and_others_are_missing():
    assert set(torch_optim_patch.__all__) <= set(dir(torch_optim_patch))
    assert not hasattr(torch_optim_patch, "no_such_name")
