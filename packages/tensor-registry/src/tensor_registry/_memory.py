"""Where a dense tensor's elements lie."""

from typing import NamedTuple

import torch

from tensor_registry._errors import RegistryError


class View(NamedTuple):
    """Tensors with equal views are the same elements, read in the same way."""

    device: str
    start: int
    end: int
    """One past the last byte. Bytes in between may belong to other tensors."""
    pattern: tuple[object, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "View":
        start = tensor.data_ptr()
        pattern = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
        return cls(str(tensor.device), start, start + extent(tensor), pattern)


def extent(tensor: torch.Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()


def has_data(tensor: torch.Tensor) -> bool:
    """False on the meta device, and for storage that was freed, as FSDP frees it."""
    if tensor.is_mkldnn or tensor.numel() == 0:
        return True
    needed = tensor.storage_offset() * tensor.element_size() + extent(tensor)
    return not tensor.is_meta and tensor.untyped_storage().nbytes() >= needed


def require_data(tensor: torch.Tensor) -> None:
    if not has_data(tensor):
        raise RegistryError("this tensor has no data: it is on the meta device, or was freed.")


def may_overlap_itself(tensor: torch.Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False
