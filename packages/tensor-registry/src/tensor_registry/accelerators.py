"""Backends, which tell `tensor_registry.tensor_utils` which tensors count."""

from typing import Protocol

import torch

__all__ = ["AcceleratorBackend", "CpuAcceleratorBackend", "CudaAcceleratorBackend"]


class AcceleratorBackend(Protocol):
    """Any object with this method is a backend."""

    def is_accel_tensor(self, tensor: torch.Tensor) -> bool: ...


class CudaAcceleratorBackend:
    """Takes CUDA tensors and ignores the rest. It is the default."""

    def is_accel_tensor(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cuda


class CpuAcceleratorBackend:
    """Takes CPU tensors and ignores the rest."""

    def is_accel_tensor(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu
