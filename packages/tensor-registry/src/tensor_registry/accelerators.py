"""Backends, which select the tensors that `tensor_registry.tensor_utils` works on."""

from typing import Protocol

import torch

__all__ = ["AcceleratorBackend", "CpuAcceleratorBackend", "CudaAcceleratorBackend"]


class AcceleratorBackend(Protocol):
    """The interface of a backend. Any object with an `is_accel_tensor` method is one.

    Example:
        ```python
        import torch
        from tensor_registry.tensor_utils import collect_module_tensors


        class MatricesOnly:
            def is_accel_tensor(self, tensor):
                return tensor.ndim == 2


        print(list(collect_module_tensors(torch.nn.Linear(2, 2), MatricesOnly())))  # ['weight']
        ```
    """

    def is_accel_tensor(self, tensor: torch.Tensor) -> bool:
        """Decide whether a tensor belongs to this backend.

        Args:
            tensor: A tensor of the model.

        Returns:
            True to include the tensor, or False to ignore it.
        """


class CudaAcceleratorBackend:
    """Selects CUDA tensors and ignores the rest. It is the default backend.

    Example:
        ```python
        import torch
        from tensor_registry.accelerators import CudaAcceleratorBackend

        print(CudaAcceleratorBackend().is_accel_tensor(torch.ones(1)))  # False
        ```
    """

    def is_accel_tensor(self, tensor: torch.Tensor) -> bool:
        """Decide whether a tensor belongs to this backend.

        Args:
            tensor: A tensor of the model.

        Returns:
            Whether the tensor is on a CUDA device.
        """
        return tensor.is_cuda


class CpuAcceleratorBackend:
    """Selects CPU tensors and ignores the rest.

    Example:
        ```python
        import torch
        from tensor_registry.accelerators import CpuAcceleratorBackend

        print(CpuAcceleratorBackend().is_accel_tensor(torch.ones(1)))  # True
        ```
    """

    def is_accel_tensor(self, tensor: torch.Tensor) -> bool:
        """Decide whether a tensor belongs to this backend.

        Args:
            tensor: A tensor of the model.

        Returns:
            Whether the tensor is on the CPU.
        """
        return tensor.is_cpu
