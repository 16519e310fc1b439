"""The accelerators of the frameworks that the program has loaded, behind one interface.

A framework is never imported here: one that is not loaded has queued no work.
"""

import sys
from typing import Any, Protocol


class Device(Protocol):
    """One framework's current accelerator. Each method takes the framework's module."""

    def synchronize(self, framework: Any, /) -> None:
        """Wait for the queued work. With no accelerator, do nothing."""


class TorchDevice:
    def synchronize(self, torch: Any, /) -> None:
        # Call first and ask later: tests patch this call on machines with no accelerator.
        try:
            torch.accelerator.synchronize()
        except Exception:
            if torch.accelerator.is_available():
                raise


class PaddleDevice:
    def synchronize(self, paddle: Any, /) -> None:
        if paddle.device.get_device() != "cpu":
            paddle.device.synchronize()


_DEVICES: dict[str, Device] = {"torch": TorchDevice(), "paddle": PaddleDevice()}


def synchronize() -> None:
    """Wait until every loaded framework has finished the work on its current accelerator."""
    for name, device in _DEVICES.items():
        if (framework := sys.modules.get(name)) is not None:
            device.synchronize(framework)
