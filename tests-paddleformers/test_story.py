"""paddle-spmd lays out PaddleFormers' Llama, paddle-comm trains it, and step-timer watches."""

import json
import math
import subprocess
import sys

import pytest
import story

import paddle_spmd
import step_timer

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
JOB = {"cluster": "cpu", "global_batch": story.BATCH, "seq_len": story.LENGTH}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    story.paddle.seed(0)
    config = story.LlamaConfig(**SIZES, **HEADS, initializer_range=0.3, fuse_rms_norm=False)
    story.LlamaForCausalLM(config).save_pretrained(str(folder))
    return folder


def train(device, pretrained, folder, ranks):
    """Train with the settings that `tune` prints, and return what each rank saw."""
    folder.mkdir()
    settings = folder / "settings.txt"
    options = {**JOB, "devices": ranks, "tp": ranks}
    tune = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    tune += ["--no-flash-attention"] * (device == "cpu")
    with settings.open("w") as output:
        subprocess.run(module("paddle_spmd", "tune", pretrained, *tune), stdout=output, check=True)

    launcher = {
        "cpu": ["paddle_comm", "run", f"--ranks={ranks}"],
        "gpu": ["paddle.distributed.launch", f"--nproc_per_node={ranks}"],
    }[device]
    program = story.__file__, device, pretrained, settings, folder
    timed = module("step_timer", "run", "--out", folder / "logs", "-m", *launcher, *program)
    subprocess.run(timed, cwd=folder, check=True)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]


def module(*words):
    return [sys.executable, "-m", *words]


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpus(2))])
def test_the_story(device, pretrained, tmp_path):
    (serial,) = train(device, pretrained, tmp_path / "serial", 1)
    ranks = train(device, pretrained, tmp_path / "parallel", 2)
    assert len(serial["losses"]) == story.STEPS
    tolerance = 1e-4 if device == "cpu" else 2e-2  # Only a GPU computes in bfloat16.
    assert ranks[0]["losses"] == pytest.approx(serial["losses"], rel=tolerance)

    model = paddle_spmd.ModelSpec.from_config(pretrained)
    best = paddle_spmd.tune(model, devices=2, tp=2, flash_attention=device == "gpu", **JOB)[0]
    (predicted,) = best.traffic
    # The loss reduces three float32 numbers for each token inside its kernel, where no call shows.
    calls, size = predicted.calls - 3, predicted.bytes - 3 * 4 * story.BATCH * story.LENGTH
    for rank in ranks:
        assert [kind for kind, _ in rank["calls"]] == [predicted.kind] * calls
        assert sum(2 * math.prod(shape) for _, shape in rank["calls"]) == size  # in bfloat16

    report = step_timer.report(tmp_path / "parallel/logs")
    assert (report["world_size"], report["steps"]) == (2, story.STEPS)
    assert report["communication"]["seconds"] > 0
