"""Synchronizes devices and their streams. No other module waits for a device.

A tensor does not record which stream last wrote it, and each thread has its own current stream. An
operation therefore synchronizes the whole device first, and may then use any thread's stream.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from tensor_registry import _private
from tensor_registry._errors import RegistryError


def wait_for(tensors: Iterable[torch.Tensor]) -> None:
    """Wait for the queued work, on every stream, that may read or write the tensors."""
    # With no GPU in use nothing is queued, and `is_pinned` would create a context on one.
    gpus = _private.gpus_in_use() if torch.cuda.is_initialized() else []
    devices = set()
    for tensor in tensors:
        if not tensor.is_cpu:
            devices.add(tensor.device)
        elif gpus and not tensor.is_mkldnn and tensor.is_pinned():
            devices.update(gpus)  # any may be copying into it, after `to("cpu", non_blocking=True)`
            gpus = []
    for device in devices:
        if device.type == "cuda":
            _require_cuda()
            torch.cuda.synchronize(device)
        elif torch.device(device.type) == torch.accelerator.current_accelerator():
            torch.accelerator.synchronize(device)


def _require_cuda() -> None:
    if _private.is_cuda_lost_to_a_fork():
        raise RegistryError(
            "this process was forked after CUDA had started, so it cannot read or write a GPU's "
            "tensors. Start it with multiprocessing's 'spawn' method."
        )


@contextmanager
def using_gpu(index: int | None) -> Iterator[None]:
    """Make a GPU's context current in this thread, for a library that calls the driver itself."""
    if index is None:
        yield
        return
    with torch.cuda.device(index):
        torch.cuda.current_stream().query()  # a new thread has no context until its first call
        yield


def start(copy: Callable[[bool], object], device: torch.device) -> Callable[[], None]:
    """Call `copy(non_blocking)` between the host and `device`, and return a function that waits."""
    if device.type != "cuda":
        copy(False)
        return lambda: None
    copy(True)
    wait: Callable[[], None] = torch.cuda.current_stream(device).record_event().synchronize
    return wait
