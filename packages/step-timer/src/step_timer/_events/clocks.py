"""The clocks of the host, torch and Paddle, behind one interface that never synchronizes.

This module imports no framework, and uses a device only after the program has initialized it.
"""

import sys
from typing import Any, Protocol


class Clock(Protocol):
    """A source of timing events, which a device timestamps when its queue reaches them.

    `Recorder` finds torch's or Paddle's accelerator by itself. Implement this protocol to time
    another device, and pass an instance as `clock`. No method may wait for the device.

    Example:
        ```python
        import step_timer


        class PretendDevice:
            now = 0.0

            def event(self):
                return {}

            def is_usable(self):
                return True

            def record(self, event):
                event["time"] = self.now

            def is_ready(self, event):
                return True

            def seconds(self, start, end):
                return end["time"] - start["time"]

            def stage(self, count):
                return count


        device = PretendDevice()
        with step_timer.Recorder(clock=device) as recorder:
            for _ in range(5):
                device.now += 0.25
                recorder.mark("forward")
                recorder.step()
            print(recorder.metrics()["forward_device_ms"])  # 250.0
        ```
    """

    def event(self) -> Any:
        """Create an event. The recorder pools its events, and records each one many times.

        Returns:
            An object that the other methods accept, or None if there is no device.
        """

    def is_usable(self) -> bool:
        """Tell whether events may be recorded and queried now.

        Returns:
            False while a graph is being captured, and otherwise True.
        """

    def record(self, event: Any) -> None:
        """Queue an event behind the work that the device has been given so far.

        Args:
            event: A result of `event()`.
        """

    def is_ready(self, event: Any) -> bool:
        """Query an event without waiting for it.

        Args:
            event: An event that was recorded.

        Returns:
            Whether the device has reached the event.
        """

    def seconds(self, start: Any, end: Any) -> float:
        """Measure the device time between two events that are both ready.

        Args:
            start: The earlier event.
            end: The later event.

        Returns:
            The elapsed seconds.
        """

    def stage(self, count: Any) -> Any:
        """Start a non-blocking copy of a count to the host.

        Args:
            count: A device tensor with one element, which was passed to `Recorder.step`.

        Returns:
            The host copy. The recorder calls `float` on it only after a later event is ready.
        """


class HostClock:
    """The clock of a program with no accelerator. It has no events."""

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
    """The part of the event API that torch's and Paddle's device modules share."""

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
    """Return the clock of the accelerator that the program has initialized, if any."""
    for name in "cuda", "xpu":
        module = sys.modules.get(f"torch.{name}")
        is_initialized = getattr(module, "is_initialized", None)  # the module may be mid-import
        if is_initialized and is_initialized():
            return TorchClock(module)
    paddle = sys.modules.get("paddle")
    if hasattr(paddle, "get_device") and paddle.get_device() != "cpu":  # type: ignore[union-attr]
        return PaddleClock(sys.modules["paddle.device"])
    return HostClock()


def is_on_device(count: Any) -> bool:
    """Whether a count is a Paddle or torch tensor on an accelerator."""
    if (place := getattr(count, "place", None)) is not None:
        return not place.is_cpu_place()
    return not getattr(count, "is_cpu", True)
