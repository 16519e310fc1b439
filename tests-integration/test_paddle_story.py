"""paddle-spmd's plans run on two ranks of paddle-comm. tests-paddleformers/ has a whole trainer."""

import json
import os
import subprocess
import sys

import applied_plan
import paddle
import paddle_story as story
import pytest

import paddle_spmd
import step_timer


def plan_the_decoder():
    with paddle.LazyGuard():
        model = story.Decoder()
    ids = paddle.static.InputSpec([story.BATCH, story.LENGTH], "int64", "ids")
    # paddle-comm's layers take and return replicated activations between the blocks.
    replicated = {"ids": (None, None), "embed.*": (None, None), "head.weight": (None, None)}
    replicated |= dict.fromkeys(
        ["*norm*", "head.bias", "*.out_proj.bias", "*.linear2.bias"], (None,)
    )
    graph = paddle_spmd.trace(model, [ids])
    return paddle_spmd.search(graph, paddle_spmd.Mesh(mp=2), pinned=replicated, cluster="cpu")


def launch(program, device, folder):
    launcher = {
        "cpu": ["paddle_comm", "run", "--ranks=2"],
        "cuda": ["paddle.distributed.launch", "--nproc_per_node=2"],
    }[device]
    command = [sys.executable, "-m", *launcher, program.__file__, device, folder]
    settings = {"NVIDIA_TF32_OVERRIDE": "0"}  # TF32 rounds too much.
    subprocess.run(command, cwd=folder, env=os.environ | settings, check=True)


@pytest.mark.slow
def test_a_plan_that_gloo_cannot_run_gives_the_serial_gradients(device, tmp_path):
    x = paddle.static.InputSpec(applied_plan.SHAPE, "float32", "x")
    graph = paddle_spmd.trace(applied_plan.Model(), [x], training=True)
    shardings = {"x": ("mp", None), "position": (None, "mp"), "down.weight": ("mp", None)}
    mesh = paddle_spmd.Mesh(mp=2)
    plan = paddle_spmd.propagate(graph, mesh, shardings, cluster="h100", dynamic=True)
    assert {collective.kind for collective in plan.collectives} >= {"all_to_all", "reduce_scatter"}
    assert paddle_spmd.check(plan) == []
    plan.save(tmp_path / "plan.json")

    launch(applied_plan, device, tmp_path)

    for rank in range(2):
        errors = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert len(errors) == 5
        assert max(errors.values()) < 1e-5


@pytest.mark.slow
def test_the_story(device, tmp_path):
    plan = plan_the_decoder()
    assert paddle_spmd.check(plan) == []
    assert sorted(story.styles_of(plan).values()) == ["column"] * 12 + ["row"] * 6
    plan.save(tmp_path / "plan.json")
    predicted = {}
    for collective in plan.collectives:
        calls, size = predicted.get(collective.kind, (0, 0))
        predicted[collective.kind] = [calls + 1, size + collective.bytes]

    launch(story, device, tmp_path)

    for rank in range(2):
        result = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert result["on_gpu"] == (device == "cuda")
        assert result["error"] < 1e-5
        assert result["counts"] == predicted
    findings = step_timer.report(tmp_path / "logs")["findings"]
    (straggler,) = (finding for finding in findings if finding["kind"] == "straggler")
    assert straggler["rank"] == story.SLOW_RANK
