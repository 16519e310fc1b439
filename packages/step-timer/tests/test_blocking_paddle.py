from unittest.mock import Mock

import paddle
import pytest

from step_timer import StepTimer


@pytest.mark.parametrize(("device", "calls"), [("cpu", 0), ("gpu:1", 1), ("xpu:0", 1)])
def test_it_synchronizes_on_an_accelerator_only(monkeypatch, device, calls):
    monkeypatch.setattr(paddle.device, "get_device", lambda: device)
    monkeypatch.setattr(paddle.device, "synchronize", synchronize := Mock())
    StepTimer(enabled=True).mark("start")
    assert synchronize.call_count == calls


def test_a_device_fault_is_raised(monkeypatch):
    monkeypatch.setattr(paddle.device, "get_device", lambda: "gpu:0")
    monkeypatch.setattr(paddle.device, "synchronize", Mock(side_effect=OSError("lost")))
    with pytest.raises(OSError, match="lost"):
        StepTimer(enabled=True).now()
