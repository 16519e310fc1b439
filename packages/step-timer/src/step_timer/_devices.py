"""Finds the accelerators that a program uses, and the one that its model is on.

The current device need not be the model's, and touching a device that the program has not used
would create a context on it. So this module asks only questions that touch no device.
"""

import os
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from step_timer import _private
from step_timer._events.clocks import FrameworkClock, PaddleClock, TorchClock

_STRAY_SHARE = 0.1
"""A device with less than this share of the fullest one's memory holds only stray tensors."""

_first_process: int | None = None
"""The process that first found a device. Its forks cannot use one."""


class Choice(NamedTuple):
    clocks: list[FrameworkClock]
    """One for each device that the model may be on."""
    is_guess: bool = False
    """Whether the framework could not tell, so that the one clock is the current device's."""


def choose(parameters: Iterable[Any]) -> Choice:
    """Find the model's devices by its parameters, or else by where the process has its memory."""
    global _first_process
    current = _current_clock() if _first_process in (None, os.getpid()) else None
    if current is None:
        return Choice([])
    clocks = dict.fromkeys(map(current.on_device_of, parameters))
    choice = Choice([clock for clock in clocks if clock])
    if not choice.clocks:
        choice = _by_memory(current)
    if choice.clocks:
        _first_process = os.getpid()
    return choice


def _by_memory(current: FrameworkClock) -> Choice:
    memory = allocated_bytes(current)
    contexts = _private.cuda_contexts() if current.kind == "cuda" else None
    if memory and (most := max(memory)):
        used = [index for index, size in enumerate(memory) if size >= _STRAY_SHARE * most]
    elif contexts is not None:  # there are no tensors yet, or the allocator keeps no statistics
        used = contexts
    else:
        return Choice([]) if memory else Choice([current], is_guess=True)
    if len(used) > 1 and (index := current.current_index()) and index in used:
        used = [index]  # only device 0 is current without the program having chosen it
    return Choice([current.on(index) for index in used])


def allocated_bytes(clock: FrameworkClock) -> list[int]:
    """Return the process's memory on each device, or nothing if the framework cannot tell."""
    try:
        return list(map(clock.module.memory_allocated, range(clock.module.device_count())))
    except (AttributeError, RuntimeError, ValueError):
        return []


def bytes_in_use(clock: FrameworkClock) -> int | None:
    """Return the process's memory on a clock's device, if the framework can tell."""
    try:
        return int(clock.module.memory_allocated(clock.current_index()))
    except (AttributeError, RuntimeError, ValueError):
        return None


def _current_clock() -> FrameworkClock | None:
    """Return the current device's clock, if the program may have used an accelerator."""
    for kind in "cuda", "xpu":
        module = sys.modules.get(f"torch.{kind}")
        is_initialized = getattr(module, "is_initialized", None)  # the module may be mid-import
        if is_initialized and is_initialized():
            return TorchClock(module, kind)
    return paddle_clock()


def paddle_clock() -> PaddleClock | None:
    """Return the clock of Paddle's current accelerator, if Paddle is loaded and has any."""
    paddle: Any = sys.modules.get("paddle")
    if not hasattr(paddle, "get_device"):
        return None
    kind, _, index = paddle.device.get_device().partition(":")
    if kind != "cpu":
        return PaddleClock(paddle.device, kind, int(index) if index.isdecimal() else 0)
    clock = PaddleClock(paddle.device, "gpu", 0)  # a model can be on one while the CPU is current
    return clock if paddle.is_compiled_with_cuda() and any(allocated_bytes(clock)) else None
