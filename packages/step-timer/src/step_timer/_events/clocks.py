"""The clocks of the host, torch and Paddle, behind one interface that never synchronizes.

This module imports no framework, and uses a device only after the program has initialized it.
"""

import sys
from math import nan
from typing import Any, Protocol, Self


class Clock(Protocol):
    """A source of timing events, which a device timestamps when its queue reaches them.

    `Recorder` finds torch's or Paddle's accelerator by itself. Implement this protocol to time
    another device, and pass an instance as `clock`. No method may wait for the device. `is_usable`
    and `record` are also called around a garbage collection, on the recorder's thread.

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


class FrameworkClock:
    """One device's clock, in the part of the API that torch's and Paddle's device modules share.

    With no index, it is the clock of whichever device is current.
    """

    def __init__(self, module: Any, kind: str, index: int | None = None) -> None:
        self.module, self.kind, self.index = module, kind, index

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(self.index)

    def __str__(self) -> str:
        return self.kind if self.index is None else f"{self.kind}:{self.index}"

    def on(self, index: int) -> Self:
        return type(self)(self.module, self.kind, index)

    def on_device_of(self, tensor: Any) -> Self | None:
        """Return the clock of a tensor's device, or None if that is of another kind."""
        raise NotImplementedError

    def current_index(self) -> int:
        return int(self.module.current_device()) if self.index is None else self.index

    def stream(self) -> Any:
        """Return the stream on which `record` would queue an event now."""
        return self.module.current_stream(self.index)

    def event(self) -> Any:
        return self.module.Event(enable_timing=True)

    def is_usable(self) -> bool:
        is_capturing = getattr(self.module, "is_current_stream_capturing", None)
        return not (is_capturing and is_capturing())

    def record(self, event: Any) -> None:
        event.record()

    def is_ready(self, event: Any) -> bool:
        return bool(event.query())

    def seconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1000

    def stage(self, count: Any) -> Any:
        copy, source = self._copy_to_host(count), self.on_device_of(count)
        if source is None or source == self:
            return copy
        source.record(event := source.event())
        return CopyFromElsewhere(copy, event)

    def _copy_to_host(self, count: Any) -> Any:
        raise NotImplementedError


class CopyFromElsewhere:
    """A count from another device, about which the timed device's events say nothing."""

    def __init__(self, copy: Any, event: Any) -> None:
        self._copy, self.event = copy, event

    def __float__(self) -> float:
        return float(self._copy) if self.event.query() else nan


class TorchClock(FrameworkClock):
    any_thread = True
    """torch sets the device around each call, so a pause on another thread can be timed too."""

    def on_device_of(self, tensor: Any) -> Self | None:
        device = getattr(tensor, "device", None)
        return (
            self.on(device.index) if device and getattr(device, "type", "") == self.kind else None
        )

    def record(self, event: Any) -> None:
        event.record(None if self.index is None else self.module.current_stream(self.index))

    def _copy_to_host(self, count: Any) -> Any:
        return count.detach().to("cpu", non_blocking=True)


class PaddleClock(FrameworkClock):
    def on_device_of(self, tensor: Any) -> Self | None:
        place = str(getattr(tensor, "place", ""))  # such as "Place(gpu:1)"
        kind, _, index = place.removeprefix("Place(").removesuffix(")").partition(":")
        return self.on(int(index)) if kind == self.kind else None

    def stream(self) -> Any:
        return None  # Paddle's collectives keep their streams to themselves

    def event(self) -> Any:
        """An event is always recorded on the device that was current when it was created."""
        paddle = sys.modules["paddle"]
        with self.module.device_guard(str(self)):
            if paddle.in_dynamic_mode():
                paddle.empty([0])  # only an op makes Paddle's current device CUDA's too
            return super().event()

    def _copy_to_host(self, count: Any) -> Any:
        return count.detach().pin_memory(blocking=False)


def is_on_device(count: Any) -> bool:
    """Whether a count is a Paddle or torch tensor on an accelerator."""
    if (place := getattr(count, "place", None)) is not None:
        return not place.is_cpu_place()
    return not getattr(count, "is_cpu", True)
