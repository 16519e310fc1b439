"""What `demo`, `check` and `inspect` do with good input, and with users' mistakes."""

import json
import os
import pickle
import shutil
import sys

import pytest
import torch
from typer.testing import CliRunner

from torch_optim_patch._cli import app, check, demo, options
from torch_optim_patch._trial.optimizers import OptimizerSpec
from torch_optim_patch._trial.ranks import run_ranks

from .trials import UsesOneLate


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.slow
def test_without_flashoptim_the_demo_patches_a_stand_in(monkeypatch):
    monkeypatch.setattr(demo, "find_spec", lambda name: None)
    outcome = CliRunner().invoke(app, ["demo", "--json"])
    assert outcome.exit_code == 0
    result = json.loads(outcome.stdout)
    unpatched, patched = result["trials"]
    assert unpatched["failure"] or unpatched["error_by_ranks"]["3"] > 0.1
    assert patched["error_by_ranks"] == {"2": 0, "3": 0}
    if hasattr(torch.optim, "Muon"):
        repeated, divided = result["owners"]
        assert (divided["flops"], divided["same_bits"]) == (repeated["flops"] / 2, True)
    assert "stand-in" in list(demo.render(result))[-1]


def large_model():
    return torch.nn.Sequential(torch.nn.Embedding(50257, 768), torch.nn.Linear(768, 1))


@pytest.mark.slow
def test_check_shrinks_a_model_and_shows_what_the_patch_fixes():
    model = ["--model", f"{__name__}:large_model"]
    done = invoke(
        "check", "tests.custom_optimizers:CountsEverywhere", *model, "-a", "lr=0.1", "--json"
    )
    assert done.exit_code == 0, done.output
    result = json.loads(done.stdout)
    assert result["shapes"] == [[49, 256], [1, 768], [1]]
    assert [cell["ok"] for cell in result["unpatched"].values()] == [True] + [False] * 4
    assert [cell["error"] for cell in result["patched"].values()] == [0, None, 0, 0, 0]


@pytest.mark.slow
def test_check_shows_a_silent_error_and_the_refusal():
    done = invoke(
        "check", "tests.custom_optimizers:NormalizedAdam", "--shapes", "8x5", "--world-sizes", "2 1"
    )
    assert done.exit_code == 1
    assert "refused" in done.stdout
    assert 'cheapest mode that is right is patch(optimizer, gather="owner")' in done.stdout


@pytest.fixture
def script(tmp_path, monkeypatch):
    """A user's file, as an editor on Windows saves it."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    text = "from torch.nn import Linear\nprint('hello')\nnet = Linear(3, 2)\nmake = lambda: net\n"
    (tmp_path / "my net.py").write_text(text, "utf-8-sig", newline="\r\n")
    return tmp_path / "my net.py"


@pytest.mark.parametrize("name", ["{}:make", " {}:make()\r", "{}:net", "~/my net.py:make"])
def test_models_as_people_name_them(script, name, capsys):
    assert check.model_shapes(name.format(script)) == [(2, 3), (2,)]
    assert not capsys.readouterr().out


def make_and_find_the_output(spec):
    optimizer = spec([torch.nn.Parameter(torch.ones(2))])
    return type(optimizer).__name__, os.path.sameopenfile(1, 2)


def test_an_optimizer_may_be_in_a_file_and_print(tmp_path):
    (tmp_path / "my sgd.py").write_text("import torch\nclass Mine(torch.optim.SGD): pass\n")
    spec = OptimizerSpec(f"{tmp_path}/my sgd.py:Mine")
    assert run_ranks(1, make_and_find_the_output, spec) == ["Mine", True]


@pytest.mark.parametrize("text", ["3x4,7", " 3 X 4 ; 7,", "(3, 4), (7,)", "[[3,4],[7]]", "3*4 7"])
def test_shapes_as_people_type_them(text):
    assert options.parse_shapes(text) == [(3, 4), (7,)]


def test_arguments_as_people_type_them():
    typed = ["lr = 1e-3", "betas=0.9,0.95", "fused=true", "beta3=None", "kind=match_rms", "s='1'"]
    values = [1e-3, (0.9, 0.95), True, None, "match_rms", "1"]
    assert list(options.parse_arguments(typed).values()) == values


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shapes", "3x0"], "'3x0' is not a shape"),
        (["--shapes", "400x400x400x400"], "over 4,194,304 elements"),
        (["--world-sizes", "2"], "two world sizes"),
        (["--world-sizes", "2,512"], "from 1 to 16"),
        (["--arg", "0.1"], "not an argument"),
        (["--arg", "speed=1"], "unexpected keyword argument 'speed'"),
        (["--model", "no_such_module:f"], "cannot build no_such_module:f"),
        (["--model", "net.py"], "as MODULE:NAME or FILE.py:NAME"),
        (["--model", "builtins:dict"], "not a torch.nn.Module"),
    ],
)
def test_check_refuses_bad_input(arguments, message):
    done = invoke("check", "torch.optim:SGD", *arguments)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.fixture(scope="module")
def checkpoint(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("my run") / "step [3]"
    trial = UsesOneLate(OptimizerSpec("bitsandbytes.optim:AdamW8bit"), [(5,), (33, 256), (7,)])
    ranks(2, trial.train_and_save, folder)
    return folder


def test_inspect_summarizes_the_state(checkpoint):
    done = invoke("inspect", checkpoint / ".metadata", "--json")
    (found,) = json.loads(done.stdout)["optimizers"]
    assert (done.exit_code, found["parameters"], found["shards"]) == (0, 3, 2)
    assert (found["steps"], found["format_versions"]) == (["3"], [1])
    assert found["never_stepped"] == ["weights.0"]
    codes = [row for row in found["state"] if row["dtype"] == "uint8"]
    assert [33 * 256 < row["bytes"] < 33 * 256 + 5000 for row in codes] == [True, True]
    assert "3 parameters in 2 shards, at step 3" in invoke("inspect", checkpoint).stdout


def test_inspect_notices_damage(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    (folder / "__1_0.distcp").write_bytes(b"short")
    done = invoke("inspect", folder)
    assert done.exit_code == 1
    assert "__1_0.distcp is missing or cut short" in done.stdout
    assert f"Try {folder}" in invoke("inspect", tmp_path).stderr
    assert "there is no folder" in invoke("inspect", tmp_path / "typo").stderr
    (folder / ".metadata").write_bytes((checkpoint / ".metadata").read_bytes()[:500])
    assert "damaged" in invoke("inspect", folder).stderr


def test_inspect_flags_data_that_is_newer_than_the_index(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    later = (folder / ".metadata").stat().st_mtime + 1
    os.utime(folder / "__1_0.distcp", (later, later))
    done = invoke("inspect", folder, "--json")
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.exit_code, finding.partition(".distcp")[0]) == (1, "__1_0")
    assert "newer than the index" in finding


def test_inspect_runs_nothing_that_a_pickle_names(tmp_path):
    class Creates:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    (tmp_path / ".metadata").write_bytes(pickle.dumps(Creates()))
    done = invoke("inspect", tmp_path)
    assert done.exit_code == 2
    assert "which no checkpoint needs" in done.stderr
    assert not (tmp_path / "created").exists()
