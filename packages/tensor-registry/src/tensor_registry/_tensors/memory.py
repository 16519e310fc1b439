"""Describes where a dense tensor's elements are in memory, and which tensors overlap."""

from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from tensor_registry._errors import RegistryError

T = TypeVar("T")

ALIGNMENT = 16  # the size of the widest element, a complex128
_SOLVER_STEPS = 10_000  # the work that NumPy may spend on deciding one overlap


class Layout(NamedTuple):
    """How to read elements from a start address. Strides count elements."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    signs: tuple[bool, bool] = (False, False)
    """Whether the tensor's conjugate bit and negative bit are set."""

    @property
    def extent(self) -> int:
        """The number of bytes from the first element to the end of the last."""
        steps = zip(self.shape, self.strides, strict=True)
        return (1 + sum((size - 1) * stride for size, stride in steps)) * self.dtype.itemsize


class View(NamedTuple):
    """A tensor's place in memory. Tensors with equal views read the same elements alike."""

    device: str
    start: int
    end: int
    """One past the last byte. Bytes in between may belong to other tensors."""
    layout: Layout

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "View":
        if tensor.is_mkldnn:  # mkldnn hides its address, so only identity shows sharing
            return cls(f"mkldnn {id(tensor)}", 0, 1, Layout(tensor.dtype, (), ()))
        start, signs = tensor.data_ptr(), (tensor.is_conj(), tensor.is_neg())
        layout = Layout(tensor.dtype, tensor.shape, tensor.stride(), signs)
        device = "cpu" if tensor.is_cpu else str(tensor.device)
        return cls(device, start, start + extent(tensor), layout)

    @property
    def address(self) -> tuple[str, int]:
        """The device and the first byte."""
        return self.device, self.start

    def may_self_overlap(self) -> bool:
        """Return whether two elements may share memory, as in an expanded tensor."""
        reach = 1
        for stride, size in sorted(zip(self.layout.strides, self.layout.shape, strict=True)):
            if size > 1 and stride < reach:
                return True
            reach += (size - 1) * stride
        return False

    def may_overlap(self, other: "View") -> bool:
        """Return whether the two views may share a byte. Interleaved columns do not."""
        if self.start == other.start:
            return True
        try:
            return np.shares_memory(self._as_fake_array(), other._as_fake_array(), _SOLVER_STEPS)  # type: ignore[arg-type]
        except (np.exceptions.TooHardError, OverflowError, ValueError):
            return True

    def _as_fake_array(self) -> np.ndarray[Any, Any]:
        """Return an array at these addresses, for `np.shares_memory`. It must never be read."""
        width = self.layout.dtype.itemsize
        interface = {
            "data": (self.start, True),
            "shape": tuple(self.layout.shape),
            "strides": tuple(stride * width for stride in self.layout.strides),
            "typestr": f"|V{width}",
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def group_overlapping(items: Iterable[T], view_of: Callable[[T], View]) -> Iterator[list[T]]:
    """Group the items whose address ranges overlap. Each group is sorted by address."""
    group: list[T] = []
    reach = "", 0
    for item in sorted(items, key=lambda item: view_of(item).address):
        view = view_of(item)
        if group and view.address >= reach:
            yield group
            group = []
        group.append(item)
        reach = max(reach, (view.device, view.end))
    if group:
        yield group


def extent(tensor: torch.Tensor) -> int:
    """Return the number of bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return Layout(tensor.dtype, tensor.shape, tensor.stride()).extent


def has_data(tensor: torch.Tensor) -> bool:
    """Return False for a meta tensor, and for one whose storage was freed, as FSDP does."""
    if tensor.is_mkldnn or tensor.numel() == 0:
        return True
    needed = tensor.storage_offset() * tensor.element_size() + extent(tensor)
    return not tensor.is_meta and tensor.untyped_storage().nbytes() >= needed


def require_data(tensor: torch.Tensor) -> None:
    if not has_data(tensor):
        raise RegistryError("this tensor has no data: it is on the meta device, or was freed.")
