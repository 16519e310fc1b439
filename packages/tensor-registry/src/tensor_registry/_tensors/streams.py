"""Synchronizes devices and their streams. No other module waits for a device.

A tensor does not record which stream last wrote it, and each thread has its own current stream. An
operation therefore synchronizes the whole device first, and may then use any thread's stream.
"""

from collections.abc import Callable, Iterable

import torch

from tensor_registry import _private


def wait_for(tensors: Iterable[torch.Tensor]) -> None:
    """Wait for the queued work, on every stream, that may read or write the tensors."""
    devices, has_pinned = set(), False
    for tensor in tensors:
        if not tensor.is_cpu:
            devices.add(tensor.device)
        elif not has_pinned and torch.cuda.is_initialized() and not tensor.is_mkldnn:
            has_pinned = tensor.is_pinned()
    if has_pinned:  # any GPU may still be copying into it, after `to("cpu", non_blocking=True)`
        devices.update(_private.gpus_in_use())
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        elif torch.device(device.type) == torch.accelerator.current_accelerator():
            torch.accelerator.synchronize(device)


def start(copy: Callable[[bool], object], device: torch.device) -> Callable[[], None]:
    """Call `copy(non_blocking)` between the host and `device`, and return a function that waits."""
    if device.type != "cuda":
        copy(False)
        return lambda: None
    copy(True)
    wait: Callable[[], None] = torch.cuda.current_stream(device).record_event().synchronize
    return wait
