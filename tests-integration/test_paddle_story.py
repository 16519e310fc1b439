"""paddle-spmd plans a decoder, paddle-comm runs it on two ranks, and step-timer watches."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import paddle
import paddle_story as story
import pytest

import paddle_spmd
import step_timer

SETTINGS = {
    "cpu": {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"},
    "cuda": {"PADDLE_DISTRI_BACKEND": "nccl", "NVIDIA_TF32_OVERRIDE": "0"},  # TF32 rounds too much
}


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


def launch(device, folder):
    """Paddle's launcher would choose the device by itself."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    endpoints = [f"127.0.0.1:{port + rank}" for rank in range(2)]  # only the first is opened
    job = os.environ | SETTINGS[device] | {"PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints)}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "PADDLE_TRAINERS_NUM": "2"}
    with ExitStack() as stack:
        ranks = []
        for rank, endpoint in enumerate(endpoints):
            own = dict.fromkeys(["PADDLE_TRAINER_ID", "FLAGS_selected_gpus"], str(rank))
            own["PADDLE_CURRENT_ENDPOINT"] = endpoint
            command = [sys.executable, story.__file__, device, folder]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=job | own)))
            stack.callback(ranks[-1].kill)
        assert [process.wait() for process in ranks] == [0, 0]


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

    launch(device, tmp_path)

    for rank in range(2):
        result = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert result["on_gpu"] == (device == "cuda")
        assert result["error"] < 1e-5
        assert result["counts"] == predicted
    findings = step_timer.report(tmp_path / "logs")["findings"]
    (straggler,) = (finding for finding in findings if finding["kind"] == "straggler")
    assert straggler["rank"] == story.SLOW_RANK
