"""All waiting for devices and their streams.

A tensor does not record which stream wrote it last, and each thread has a current stream of its
own. So an operation first waits for the whole device, and may then use any thread's stream.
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
    if has_pinned:  # any GPU may still be copying to it, as after `to("cpu", non_blocking=True)`
        devices.update(_private.gpus_in_use())
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        elif torch.device(device.type) == torch.accelerator.current_accelerator():
            torch.accelerator.synchronize(device)


def start(copy: Callable[[bool], object], device: torch.device) -> Callable[[], None]:
    """Call `copy(non_blocking)`, between the host and `device`. Gives what waits for its end."""
    if device.type != "cuda":
        copy(False)
        return lambda: None
    copy(True)
    wait: Callable[[], None] = torch.cuda.current_stream(device).record_event().synchronize
    return wait
