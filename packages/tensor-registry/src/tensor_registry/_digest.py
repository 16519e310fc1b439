"""The digest of one tensor."""

import torch

from tensor_registry._checksum.crc import tensor_crc, to_hex
from tensor_registry._checksum.dtensor import full_tensor_crc
from tensor_registry._errors import RegistryError
from tensor_registry._introspect import safe_isinstance
from tensor_registry._tensors.memory import require_data
from tensor_registry._tensors.parts import decompose, is_dtensor


def digest(tensor: torch.Tensor) -> str:
    """The CRC-64/NVME of the values in row-major order, as 16 hex digits.

    Strides and device make no difference, and neither shape nor dtype is included. It detects
    accidents, not tampering.

    A DTensor gives the whole tensor's digest. Every rank of its mesh must make the call, and they
    exchange 16 bytes each.

    Raises:
        RegistryError: The tensor has no data, is made of several tensors, or is a DTensor whose
            replicas disagree.
    """
    if not safe_isinstance(tensor, torch.Tensor):
        raise RegistryError(f"digest takes a tensor, not {type(tensor).__name__}. Use scan().")
    if is_dtensor(tensor):
        return to_hex(full_tensor_crc(tensor, _only_part))
    return to_hex(tensor_crc(_only_part(tensor)))


def _only_part(tensor: torch.Tensor) -> torch.Tensor:
    parts = decompose(tensor)
    if "" not in parts.tensors:
        raise RegistryError(
            f"this tensor ({parts.form}) is made of others. Use scan(tensor).digests()."
        )
    require_data(parts.tensors[""])
    return parts.tensors[""]
