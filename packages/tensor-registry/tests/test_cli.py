import json
import sys

import pytest
from safetensors.torch import load_file
from typer.testing import CliRunner

from tensor_registry import digest
from tensor_registry._cli import app, demo

from .stored import FIXTURES


@pytest.mark.parametrize("int8", [True, False])
def test_the_demo_copies_what_state_dict_leaves_stale(monkeypatch, int8):
    if not int8:
        monkeypatch.setattr(demo, "find_spec", lambda name: None)
    result = json.loads(CliRunner().invoke(app, ["demo", "--json"]).stdout)
    assert result["int8"] is int8
    assert all(row["equal"] for row in result["updates"])
    new, step, idle, flipped = (row["share"] for row in result["updates"])
    assert (new > 0.99, 0 < step < 0.05, idle, 0 < flipped < 0.01) == (True, True, 0, True)
    peer, ours = result["methods"].values()
    assert ours == {"stale": [], "largest_logit_difference": 0}
    assert len(peer["stale"]) == 5
    assert peer["largest_logit_difference"] > 0
    assert "_forward_hooks[#0]" in CliRunner().invoke(app, ["demo"]).stdout


def run(*arguments, status=0):
    result = CliRunner(env={"COLUMNS": "500"}).invoke(app, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


@pytest.fixture
def checkpoints(tmp_path):
    """One model as transformers saves it whole and in shards, and after a change."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=50, n_positions=8)
    model = GPT2LMHeadModel(config)
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "in [shards]", max_shard_size="3KB")
    model.transformer.ln_f.bias.data[3] = 0.25
    model.save_pretrained(tmp_path / "changed", max_shard_size="5KB")
    return tmp_path / "whole", tmp_path / "in [shards]", tmp_path / "changed"


def test_sharding_changes_no_digest(checkpoints):
    whole, shards, changed = checkpoints
    tensors = load_file(whole / "model.safetensors")
    listed = run("digest", shards, "--json")["tensors"]
    assert {k: row["digest"] for k, row in listed.items()} == {
        k: digest(t) for k, t in tensors.items()
    }
    assert run("digest", whole).splitlines()[1:] == run("digest", shards).splitlines()[1:]
    assert run("digest", whole).splitlines()[-1] != run("digest", changed).splitlines()[-1]
    assert "No differences" in run("diff", whole, shards / "model.safetensors.index.json")


def test_diff_says_how_much(checkpoints):
    whole, _, changed = checkpoints
    found = run("diff", whole, changed, "--json", status=1)["differences"]
    assert {path: row["largest"] for path, row in found.items()} == {"transformer.ln_f.bias": 0.25}
    assert "1 of 8 elements" in run("diff", whole, changed, status=1)
    run("diff", whole, changed, "--exclude", "*.ln_f")


def test_verify_an_ordinary_checkpoint(checkpoints, tmp_path):
    whole, shards, changed = checkpoints
    good = tmp_path / "good.json"
    good.write_text(json.dumps(run("digest", whole, "--json"), indent=2), "utf-16")
    assert "not checked" in run("verify", changed)
    assert run("verify", shards, "--against", good, "--json")["digests_checked"]
    assert "transformer.ln_f.bias" in run("verify", changed, "--against", good, status=1)
    first, second, *_ = sorted(shards.glob("*.safetensors"))
    first.write_bytes(first.read_bytes()[:-1])
    assert "truncated" in run("verify", shards, "--json", status=1)["error"]
    second.unlink()
    assert list(run("verify", shards, "--json", status=1)["problems"]) == [second.name]


def test_a_folder_with_too_few_files_or_too_many(checkpoints):
    whole, shards, changed = checkpoints
    (whole / "model.safetensors").rename(changed / "model.safetensors")  # beside stale shards
    assert "Name one" in run("diff", changed, shards, status=2)
    (shards / "model.safetensors.index.json").unlink()
    run("verify", shards)
    last = max(shards.glob("*.safetensors"))
    last.unlink()
    assert list(run("verify", shards, "--json", status=1)["problems"]) == [last.name]


def test_verify_names_the_corrupt_tensor(tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(data := (FIXTURES / "model-v1.safetensors").read_bytes())
    assert "every digest matches" in run("verify", path)
    path.write_bytes(data[:-1] + b"\1")
    assert list(run("verify", path, "--json", status=1)["problems"]) == ["cache['mask']"]


def test_an_index_may_not_point_outside_its_folder(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"w": "../x"}}')
    assert "outside its folder" in run("digest", tmp_path, status=2)


def test_audit_a_factory():
    name = "tensor_registry._cli.demo:Transformer"
    result = run("audit", name, "--json")
    assert {path: row["bytes"] for path, row in result["missed"].items()} == {
        "positions[32]": 4 * 32 * 128,
        "blocks.0.calibration.smoothing": 4 * 128,
        "blocks.1.calibration.smoothing": 4 * 128,
        "blocks._forward_hooks[#0].<steering>": 4 * 128,
    }
    assert "logit_scale" in result["floats"]
    assert "*.calibration.smoothing  2 x float32[128]  1.0 kB" in run("audit", name)


def test_audit_judges_by_memory_and_not_by_name(tmp_path):
    (tmp_path / "my model.py").write_text(
        "from tests.places import COPIED, build\n"
        "def make():\n"
        "    print('building')\n"
        "    model = build(COPIED['torchao_int8'], 1)[0]\n"
        "    model.weight = COPIED['attribute_of_parameter']()[0]\n"
        "    model.half_of_it = model.weight.data[:4]\n"
        "    return model\n"
    )
    result = run("audit", f"{tmp_path}/my model.py:make", "--json")
    assert list(result["missed"]) == ["weight.quant_state.absmax"]


@pytest.mark.parametrize(
    "name", ["~/my net.py:net", " {folder}/my net.py:make()\r", "my net.py:holder.net", "plain:net"]
)
def test_audit_takes_names_as_people_type_them(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    text = "import torch\nnet = torch.nn.Linear(3, 2)\nmake = lambda: net\n"
    text += "class holder: net = net\n"
    for file in "my net.py", "plain.py":
        (tmp_path / file).write_text(text, "utf-8-sig", newline="\r\n")
    assert run("audit", name.format(folder=tmp_path), "--json")["bytes"] == 32


def test_audit_asks_for_the_factorys_name():
    assert "net.py:build" in run("audit", "~/my net.py", status=2)


def test_audit_a_hugging_face_model_from_its_config(tmp_path):
    from transformers import LlamaConfig

    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    result = run("audit", tmp_path, "--json")
    assert result["bytes"] > 20e9
    assert "model.rotary_emb.inv_freq" in result["missed"]


@pytest.mark.hub
@pytest.mark.slow
def test_audit_a_hugging_face_model_with_its_weights():
    assert run("audit", "microsoft/resnet-50", "--weights", "--json")["missed"] == {}


@pytest.mark.parametrize(
    "arguments",
    [
        ("audit", "no_such_module:f"),
        ("audit", "builtins:dict"),
        ("verify", "/no/such"),
        ("digest", __file__),
    ],
)
def test_bad_input(arguments):
    assert "error: " in run(*arguments, status=2)
