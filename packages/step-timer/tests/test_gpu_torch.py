import gc
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from step_timer import Recorder

from .support import clock
from .support.accelerators import OnOneGpu, OnSimulatedGpus, OnTwoGpus
from .support.gpus import TorchGpus, run
from .support.programs import timed


@pytest.mark.gpus(1)
class TestOnOneGpu(OnOneGpu):
    gpus = TorchGpus


@pytest.mark.gpus(2)
class TestOnTwoGpus(OnTwoGpus):
    gpus = TorchGpus


@pytest.mark.simulated
class TestOnSimulatedGpus(OnSimulatedGpus):
    gpus = TorchGpus


def collect_on_another_thread(gpus, out):
    """Autograd's threads and a loader's collect garbage too, while the training thread waits."""

    def collect():
        for stage in "start", "stop":
            for callback in gc.callbacks:
                callback(stage, {})
            gpus.runtime.sleep(clock.FULL_COLLECTION_SECONDS if stage == "start" else 0)

    gpus.work(0, 1)
    with Recorder(out) as recorder:
        for _ in range(20):
            gpus.work(0.2, 1)
            (thread := threading.Thread(target=collect)).start()
            thread.join()
            recorder.step()
            gpus.wait(1)
    return gpus.contexts()


@pytest.mark.simulated
def test_another_threads_collection_hides_behind_the_queue(tmp_path):
    result, contexts, _ = run(TorchGpus, collect_on_another_thread, tmp_path)
    row = result["phases"]["gc"]
    assert (row["seconds"], row["device_seconds"], contexts) == (pytest.approx(2), 0, {1})


class Embedding(torch.nn.Embedding):
    def forward(self, input_ids, attention_mask):
        return (super().forward(input_ids).sum(-1) * attention_mask).sum()


def train_where_waiting_raises(device):
    model = Embedding(10, 4).to(device)
    optimizer = torch.optim.SGD(model.parameters())
    ids = torch.tensor([[3, 1, 4, 0, 0]], device=device)
    batches = [{"input_ids": ids, "attention_mask": ids > 0}] * 10
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    for batch in torch.utils.data.DataLoader(batches, batch_size=None):
        if device == "cuda":
            torch.cuda._sleep(1_000_000)
        model(**batch).backward()
        optimizer.step()
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()


def test_automatic_timing_counts_tokens_without_reading_the_device(device, tmp_path):
    result, _ = timed(tmp_path, train_where_waiting_raises, device)
    assert (result["steps"], result["rates"]["tokens"]["total"]) == (10, 30)
    assert (result["device_step_ms" if device == "cuda" else "step_ms"])["mean"] > 0


def initialize_cuda_and_train_on_the_cpu():
    torch.cuda.current_device()
    train_where_waiting_raises("cpu")
    return TorchGpus().contexts()


@pytest.mark.gpus(1)
def test_a_model_on_the_cpu_gets_no_context(tmp_path):
    result, contexts = timed(tmp_path, initialize_cuda_and_train_on_the_cpu)
    assert (result["device_step_ms"], result["warnings"], contexts) == (None, [], set())


@pytest.mark.gpus(1)
@pytest.mark.parametrize("timer", ["recorder", "auto"])
def test_forked_children_live(tmp_path, timer):
    script = Path(__file__).parent / "support" / "forks.py"
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *sys.path]))
    done = subprocess.run(
        [sys.executable, "-P", script, timer, tmp_path],
        # Each child would wait for ten seconds, for autograd's threads in the parent.
        env=os.environ | {"PYTHONPATH": paths, "TORCH_AUTOGRAD_SHUTDOWN_WAIT_LIMIT": "0"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    statuses = json.loads(done.stdout)
    assert statuses == dict.fromkeys(statuses, 0)
    assert "step-timer:" not in done.stderr
