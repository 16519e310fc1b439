"""distilgpt2 trains on two ranks, is killed, resumes on one, and warms a replica."""

import json
import math
import os
import signal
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
            "WORLD_SIZE": str(world_size),
            "PYTHONPATH": os.pathsep.join(sys.path),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        ranks = []
        for rank in range(world_size):
            environment = os.environ | settings | {"RANK": str(rank)}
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


def logged_steps(logs):
    with suppress(step_timer.LogError):
        return step_timer.report(logs)["steps"]
    return 0


def tell_the_story(stage, first_device, device):
    ranks = stage.start("train", first_device, world_size=2)
    saved, uninterrupted = (stage.news(name, ranks) for name in ("saved", "uninterrupted"))
    wait_until(lambda: logged_steps(stage.folder / "logs") >= 3, ranks)
    for process in ranks:
        process.kill()
    assert -signal.SIGKILL in [process.wait() for process in ranks]

    report = step_timer.report(stage.folder / "logs")
    assert (report["world_size"], report["missing_ranks"], report["finished"]) == (2, [], False)
    (finding,) = (found for found in report["findings"] if found["kind"] == "checkpoint")
    assert finding["details"]["count"] == 1

    trainer, (replica,) = stage.start("resume", device), stage.start("replica", device)
    resumed = stage.news("resumed", [*trainer, replica])
    assert len(saved["digests"]) == 76
    assert resumed["digests"] == saved["digests"]
    update = math.dist(uninterrupted["weights"], saved["weights"])
    assert math.dist(resumed["weights"], uninterrupted["weights"]) < 0.05 * update

    print(resumed["address"], file=replica.stdin, flush=True)
    logits = stage.news("replica", [*trainer, replica])
    assert logits["cold"] != logits["warm"] == resumed["logits"]


@pytest.fixture
def stage(pretrained, tmp_path):
    with Stage(pretrained, tmp_path) as stage:
        yield stage


@pytest.mark.timeout(1200)
def test_the_story(stage, device):
    tell_the_story(stage, device, device)


@pytest.mark.gpus(1)
@pytest.mark.timeout(1200)
def test_the_story_from_cpus_to_one_gpu(stage):
    tell_the_story(stage, "cpu", "cuda")
