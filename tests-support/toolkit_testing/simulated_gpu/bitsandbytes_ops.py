"""Runs bitsandbytes' CPU kernels for the simulated GPUs' tensors, and gives it managed memory."""

import ctypes
from functools import partial

import torch

from toolkit_testing.simulated_gpu import kernels, memory, torch_api

managed_buffers: list[torch.Tensor] = []
"""The memory of the paged optimizers. As in the real library, it is never freed."""


def install():
    from bitsandbytes import functional

    for op in kernels.operators("bitsandbytes"):
        kernels.register(op, partial(_run, torch_api.KERNELS.kernel_for(op)))
    functional.lib.cget_managed_ptr = _allocate_managed
    functional.lib.cprefetch = lambda address, size, device: None
    functional.lib.cfill_fp32 = functional.lib.cfill_uint8 = _fill


def _run(kernel, *args, **kwargs):
    """torch takes managed memory for the CPU's, but these kernels can use it from any GPU."""
    device = next(arg.device for arg in args if isinstance(arg, torch.Tensor) and arg.is_cuda)
    return kernel(
        *(memory.relabel(arg, device) if _is_managed(arg) else arg for arg in args), **kwargs
    )


def _is_managed(value):
    return isinstance(value, torch.Tensor) and any(
        0 <= value.data_ptr() - buffer.data_ptr() < len(buffer) for buffer in managed_buffers
    )


def _allocate_managed(size):
    managed_buffers.append(torch.full([size.value], 0x7F, dtype=torch.uint8, device=memory.CPU))
    return managed_buffers[-1].data_ptr()


def _fill(address, _, value, count):
    ctypes.memmove(address, bytes(value) * count.value, ctypes.sizeof(value) * count.value)
