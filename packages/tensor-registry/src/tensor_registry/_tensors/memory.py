"""Where a dense tensor's elements lie."""

from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from tensor_registry._errors import RegistryError

T = TypeVar("T")

ALIGNMENT = 16  # of the widest element
_SOLVER_STEPS = 10_000


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    signs: tuple[bool, bool] = (False, False)
    """Whether the values are read conjugated, and negated."""

    @property
    def extent(self) -> int:
        """The bytes from the first element to the end of the last."""
        steps = zip(self.shape, self.strides, strict=True)
        return (1 + sum((size - 1) * stride for size, stride in steps)) * self.dtype.itemsize


class View(NamedTuple):
    """Tensors with equal views are the same elements, read in the same way."""

    device: str
    start: int
    end: int
    """One past the last byte. Bytes in between may belong to other tensors."""
    layout: Layout

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "View":
        if tensor.is_mkldnn:  # it hides its memory, which only its own aliases can share
            return cls(f"mkldnn {id(tensor)}", 0, 1, Layout(tensor.dtype, (), ()))
        start, signs = tensor.data_ptr(), (tensor.is_conj(), tensor.is_neg())
        layout = Layout(tensor.dtype, tensor.shape, tensor.stride(), signs)
        return cls(str(tensor.device), start, start + extent(tensor), layout)

    def may_self_overlap(self) -> bool:
        reach = 1
        for stride, size in sorted(zip(self.layout.strides, self.layout.shape, strict=True)):
            if size > 1 and stride < reach:
                return True
            reach += (size - 1) * stride
        return False

    def may_overlap(self, other: "View") -> bool:
        """Whether an element of each may share a byte. Interleaved columns do not."""
        if self.start == other.start:
            return True
        try:
            return np.shares_memory(self._as_fake_array(), other._as_fake_array(), _SOLVER_STEPS)  # type: ignore[arg-type]
        except (np.exceptions.TooHardError, OverflowError, ValueError):
            return True

    def _as_fake_array(self) -> np.ndarray[Any, Any]:
        """An array at these addresses, for NumPy to reason about. It must never be read."""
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
    """Group the items whose stretches of memory meet, each group in the order of its addresses."""
    group: list[T] = []
    reach = "", 0
    for item in sorted(items, key=lambda item: view_of(item)[:2]):
        view = view_of(item)
        if group and view[:2] >= reach:
            yield group
            group = []
        group.append(item)
        reach = max(reach, (view.device, view.end))
    if group:
        yield group


def extent(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    return Layout(tensor.dtype, tensor.shape, tensor.stride()).extent


def has_data(tensor: torch.Tensor) -> bool:
    """False on the meta device, and for storage that was freed, as FSDP frees it."""
    if tensor.is_mkldnn or tensor.numel() == 0:
        return True
    needed = tensor.storage_offset() * tensor.element_size() + extent(tensor)
    return not tensor.is_meta and tensor.untyped_storage().nbytes() >= needed


def require_data(tensor: torch.Tensor) -> None:
    if not has_data(tensor):
        raise RegistryError("this tensor has no data: it is on the meta device, or was freed.")
