from unittest.mock import Mock, call, patch

import pytest
import torch

from step_timer import StepTimer


def test_it_synchronizes_once_and_then_reads_the_clock():
    timer, calls = StepTimer(enabled=True), Mock()
    with patch("torch.accelerator.synchronize", calls.sync), patch("time.perf_counter", calls.read):
        timer.mark("start")
        timer.now()
        timer.mark_value("fetch", 1.0)
    assert calls.mock_calls == [call.sync(), call.read()] * 2


def test_disabled_it_never_synchronizes():
    timer = StepTimer()
    with patch("torch.accelerator.synchronize") as synchronize:
        timer.mark("start")
        timer.now()
    synchronize.assert_not_called()


def test_a_failed_synchronize_is_ignored_only_with_no_accelerator(monkeypatch):
    timer = StepTimer(enabled=True)
    monkeypatch.setattr(torch.accelerator, "synchronize", Mock(side_effect=RuntimeError("lost")))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    assert timer.now() > 0
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    with pytest.raises(RuntimeError, match="lost"):
        timer.now()
