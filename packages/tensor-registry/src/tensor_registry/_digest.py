"""The digest of one tensor."""

import torch

from tensor_registry._checksum.crc import tensor_crc, to_hex
from tensor_registry._checksum.dtensor import full_tensor_crc
from tensor_registry._errors import RegistryError
from tensor_registry._introspect import safe_isinstance
from tensor_registry._tensors.memory import require_data
from tensor_registry._tensors.parts import decompose, is_dtensor


def digest(tensor: torch.Tensor) -> str:
    """Compute the CRC-64/NVME of a tensor's values in row-major order.

    Strides and device make no difference, and neither shape nor dtype is included. A digest
    detects accidental corruption, not tampering.

    For a DTensor, the result is the digest of the full tensor. Every rank of its mesh must make
    the call, and the ranks exchange only 16 bytes each.

    Args:
        tensor: A dense tensor, or a DTensor with dense shards. For a sparse or quantized tensor,
            use `scan(tensor).digests()`.

    Returns:
        The digest, as 16 hex digits.

    Raises:
        RegistryError: The argument is not a tensor, has no data, or is made of several tensors.
            For a DTensor, also if it is partial, its replicas disagree, a shard has an unexpected
            shape, or this rank is outside its mesh.

    Example:
        ```python
        import torch
        import tensor_registry

        tensor = torch.tensor(list(b"123456789"), dtype=torch.uint8)
        print(tensor_registry.digest(tensor))  # ae8b14860a799888
        ```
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
