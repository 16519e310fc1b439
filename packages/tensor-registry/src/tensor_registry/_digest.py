"""CRC-64/NVME of a tensor's values."""

import ctypes
from collections.abc import Iterator

import torch
from awscrt.checksums import crc64nvme

from tensor_registry._errors import RegistryError
from tensor_registry._inert import is_a
from tensor_registry._memory import require_data
from tensor_registry._parts import as_bits, take_apart

_CHUNK_BYTES = 4 << 20


def digest(tensor: torch.Tensor) -> str:
    """The CRC-64/NVME of the values in row-major order, as 16 hex digits.

    Strides and device make no difference, and neither shape nor dtype is included. It detects
    accidents, not tampering.

    Raises:
        RegistryError: The tensor has no data, or is made of several tensors.
    """
    if not is_a(tensor, torch.Tensor):
        raise RegistryError(f"digest takes a tensor, not {type(tensor).__name__}. Use scan().")
    parts = take_apart(tensor)
    if "" not in parts.tensors:
        raise RegistryError(
            f"this tensor ({parts.form}) is made of others. Use scan(tensor).digests()."
        )
    require_data(parts.tensors[""])
    return f"{crc(parts.tensors['']):016x}"


def crc(tensor: torch.Tensor, value: int = 0) -> int:
    """Continue the CRC `value` over a dense tensor."""
    for chunk in _chunks(as_bits(tensor.to_dense() if tensor.is_mkldnn else tensor)):
        # Not `numpy()`, which would forbid the storage to be resized ever after.
        value = crc64nvme((ctypes.c_char * chunk.nbytes).from_address(chunk.data_ptr()), value)
    return value


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The values in order, in contiguous CPU tensors. Those that are copies are small."""
    if tensor.numel() == 0:
        return
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        yield tensor
    elif tensor.nbytes <= _CHUNK_BYTES:
        yield tensor.resolve_conj().resolve_neg().contiguous().cpu()
    elif len(tensor) == 1:
        yield from _chunks(tensor[0])
    else:
        rows = max(1, _CHUNK_BYTES * len(tensor) // tensor.nbytes)
        for start in range(0, len(tensor), rows):
            yield from _chunks(tensor[start : start + rows])
