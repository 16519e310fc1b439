"""The clocks of the host, torch and Paddle, behind one interface. None of it waits for a device.

A framework is never imported here, and its device is used only once the program has started it.
"""

import sys
from typing import Any, Protocol


class Clock(Protocol):
    """Events that a device stamps when its queue reaches them."""

    def event(self) -> Any:
        """A new event, or None if there is no device."""

    def is_usable(self) -> bool:
        """False while a graph is captured, when events may be neither recorded nor asked about."""

    def record(self, event: Any) -> None: ...

    def is_ready(self, event: Any) -> bool: ...

    def seconds(self, start: Any, end: Any) -> float:
        """Called only for ready events."""

    def stage(self, count: Any) -> Any:
        """Start copying a device tensor to the host. It is read once a later event is ready."""


class HostClock:
    """With no device, the host's time is all there is."""

    def event(self) -> None:
        return None

    def is_usable(self) -> bool:
        return False

    def record(self, event: Any) -> None:
        raise NotImplementedError

    def is_ready(self, event: Any) -> bool:
        raise NotImplementedError

    def seconds(self, start: Any, end: Any) -> float:
        raise NotImplementedError

    def stage(self, count: Any) -> None:
        return None


class _FrameworkClock:
    """torch's and Paddle's device modules share these names."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def event(self) -> Any:
        return self._module.Event(enable_timing=True)

    def is_usable(self) -> bool:
        is_capturing = getattr(self._module, "is_current_stream_capturing", None)
        return not (is_capturing and is_capturing())

    def record(self, event: Any) -> None:
        event.record()

    def is_ready(self, event: Any) -> bool:
        return bool(event.query())

    def seconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1000


class TorchClock(_FrameworkClock):
    def stage(self, count: Any) -> Any:
        return count.detach().to("cpu", non_blocking=True)


class PaddleClock(_FrameworkClock):
    def stage(self, count: Any) -> Any:
        return count.detach().pin_memory(blocking=False)


def current_clock() -> Clock:
    for name in "cuda", "xpu":
        module = sys.modules.get(f"torch.{name}")
        if getattr(module, "is_initialized", bool)():
            return TorchClock(module)
    paddle = sys.modules.get("paddle")
    if hasattr(paddle, "get_device") and paddle.get_device() != "cpu":  # type: ignore[union-attr]
        return PaddleClock(sys.modules["paddle.device"])
    return HostClock()


def is_on_device(count: Any) -> bool:
    if (place := getattr(count, "place", None)) is not None:
        return not place.is_cpu_place()
    return not getattr(count, "is_cpu", True)
