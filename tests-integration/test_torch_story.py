"""Hugging Face's Trainer tunes distilgpt2 with SOAP under FSDP2, and a bfloat16 replica follows it.

A rank hangs, step-timer names it, and the job resumes on another world size.
"""

import json
import linecache
import math
import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import step_timer

pytestmark = [pytest.mark.hub, pytest.mark.slow]

PROGRAM = Path(__file__).with_name("torch_story.py")


@pytest.fixture(scope="module")
def pretrained():
    if folder := os.environ.get("DISTILGPT2"):
        return folder
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors"]
    return snapshot_download("distilbert/distilgpt2", allow_patterns=files)


class Stage(ExitStack):
    """Starts the story's processes, and ends those that are left."""

    def __init__(self, pretrained, folder):
        super().__init__()
        self._pretrained, self.folder = pretrained, folder

    def start(self, role, device, world_size=1):
        command = [sys.executable, PROGRAM, role, device, self._pretrained, self.folder]
        settings = {
            **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world_size)),
            "MASTER_ADDR": "127.0.0.1",
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            "USE_HUB_KERNELS": "0",  # On a GPU, transformers would download kernels.
            # The simulated GPUs reach a new process through the inherited path.
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *sys.path])),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        ranks = []
        for rank in range(world_size):
            environment = os.environ | settings | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
            process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, env=environment)
            ranks.append(self.enter_context(process))
            self.callback(process.kill)
        return ranks

    def news(self, name, processes):
        wait_until((self.folder / name).exists, processes)
        return json.loads((self.folder / name).read_text())


def wait_until(condition, processes):
    deadline = time.monotonic() + 900
    while True:
        statuses = {process.poll() for process in processes}
        if condition():
            return
        assert statuses == {None}, "a process ended early. See its standard error"
        assert time.monotonic() < deadline, "the story stalled"
        time.sleep(0.1)


def hangs_in(logs):
    """Return the rank and the source line of each hang that the live report shows."""
    with suppress(step_timer.LogError):
        findings = step_timer.report(logs)["findings"]
        places = [
            (f["rank"], *f["where"][:1]) for f in findings if f["kind"] == "hang" and f["where"]
        ]
        return [(rank, linecache.getline(at["file"], at["line"]).strip()) for rank, at in places]
    return []


def follow(stage, replica, job, ranks):
    """Have the replica update itself from a job, and return what it saw."""
    print(json.dumps(job["addresses"]), file=replica.stdin, flush=True)
    seen = stage.news(f"replica-{job['version']}", [*ranks, replica])
    assert seen["before"] != seen["logits"] == job["logits"]
    return seen


def tell_the_story(stage, first_device, device):
    ranks, (replica,) = stage.start("train", first_device, 2), stage.start("replica", device)
    first = stage.news("train", [*ranks, replica])
    hang = 1, "sys.stdin.read()  # the hang"
    wait_until(lambda: hangs_in(stage.folder / "train-logs") == [hang], ranks)
    whole = follow(stage, replica, first, ranks)  # A job that hangs still serves its last weights.
    for process in ranks:
        process.kill()
        process.wait()
    assert hangs_in(stage.folder / "train-logs") == [hang]

    ranks = stage.start("resume", device)
    second = stage.news("resume", [*ranks, replica])
    saved, uninterrupted = first["samples"]["3"], first["samples"]["4"]
    assert list(second["samples"]) == ["4", "5"]
    assert math.dist(second["samples"]["4"], uninterrupted) < 0.01 * math.dist(uninterrupted, saved)
    assert 0 < follow(stage, replica, second, ranks)["bytes"] < 0.05 * whole["bytes"]


@pytest.fixture
def stage(pretrained, tmp_path):
    with Stage(pretrained, tmp_path) as stage:
        yield stage


@pytest.mark.timeout(1200)
def test_the_story(stage, device):
    tell_the_story(stage, device, device)


@pytest.mark.gpus(1)
@pytest.mark.hardware
@pytest.mark.timeout(1200)
def test_the_story_from_cpus_to_one_gpu(stage):
    tell_the_story(stage, "cpu", "cuda")
