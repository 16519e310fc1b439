import paddle
import pytest

from .support.accelerators import RealGpu, SimulatedGpu, Timing


@pytest.fixture(autouse=True)
def _current_device(device):
    before = paddle.get_device()
    paddle.set_device("gpu" if device == "cuda" else "cpu")
    yield
    paddle.set_device(before)


class TestTiming(Timing):
    @pytest.fixture
    def gpu(self, device, monkeypatch):
        if device == "cuda":
            return RealGpu(paddle.device, paddle.randn([8192, 8192]))
        gpu = SimulatedGpu(monkeypatch)
        for module in paddle, paddle.device:
            monkeypatch.setattr(module, "get_device", lambda: "gpu:0")
        monkeypatch.setattr(paddle.device, "Event", gpu.event)
        monkeypatch.setattr(paddle.device, "synchronize", gpu.synchronize)
        return gpu

    @pytest.fixture
    def seven(self):
        return paddle.to_tensor(7)
