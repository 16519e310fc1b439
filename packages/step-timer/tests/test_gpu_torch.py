import pytest
import torch

from .support.accelerators import RealGpu, SimulatedGpu, Timing
from .support.programs import timed


class TestTiming(Timing):
    @pytest.fixture
    def gpu(self, device, monkeypatch):
        if device == "cuda":
            return RealGpu(torch.cuda, torch.randn(8192, 8192, device=device))
        gpu = SimulatedGpu(monkeypatch)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(torch.cuda, "Event", gpu.event)
        for module in torch.cuda, torch.accelerator:
            monkeypatch.setattr(module, "synchronize", gpu.synchronize)
        return gpu

    @pytest.fixture
    def seven(self, device):
        return torch.tensor(7, device=device)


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
        model(**batch).backward()
        optimizer.step()
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()


def test_automatic_timing_counts_tokens_without_reading_the_device(device, tmp_path):
    result, _ = timed(tmp_path, train_where_waiting_raises, device)
    assert (result["steps"], result["rates"]["tokens"]["total"]) == (10, 30)
    assert result["phases"]["backward"]["device_seconds" if device == "cuda" else "seconds"] > 0
