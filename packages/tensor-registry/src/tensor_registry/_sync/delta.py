"""Encodes the elements that differ between two versions of a piece.

An encoding has three arrays: the number of changes in each run of 65,536 elements, as uint32; each
change's position in its run, as uint16; and the new values.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from tensor_registry._tensors.chunks import as_bytes, copy_bits, is_row_major
from tensor_registry._tensors.parts import as_bits

Array = np.ndarray[Any, Any]

_RUN_BITS = 16
_WIDTHS = (1, 2, 4, 8)
_CHUNK_ELEMENTS = 1 << 18  # its mask stays in the CPU's cache
_SAMPLE = np.random.default_rng(0).random(128)  # even steps could fall in with a pattern of changes


class Changes(NamedTuple):
    positions: torch.Tensor
    """The indices of the changed elements, in row-major order."""
    values: torch.Tensor
    """Their new bits, as integers."""

    def write(self, destination: torch.Tensor) -> None:
        flat = destination if is_row_major(destination) else copy_of(destination)
        with torch.inference_mode() if flat.is_inference() else torch.no_grad():
            positions, values = (tensor.to(flat.device) for tensor in self)
            as_bits(flat).view(-1).index_copy_(0, positions, values)
        if flat is not destination:
            copy_bits(destination, flat)


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a row-major copy on the same device."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    copy_bits(copy, tensor)
    return copy


def may_be_sparse(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Judge from a sample whether `encode` is worth trying."""
    if new.element_size() not in _WIDTHS or not new.dim():
        return False
    where = np.unravel_index((_SAMPLE * new.numel()).astype(np.int64), new.shape)
    return bool(np.count_nonzero(_array(old)[where] != _array(new)[where]) < len(_SAMPLE) / 2)


def encode(old: torch.Tensor, new: torch.Tensor) -> bytes | None:
    """Return the changes between two host tensors, or None unless that halves the bytes."""
    before, after = _array(old).reshape(-1), _array(new).reshape(-1)
    runs = _runs(len(after))
    room = (after.nbytes // 2 - 4 * runs) // (2 + after.itemsize)
    found = []
    for start in range(0, len(after), _CHUNK_ELEMENTS):
        chunk = slice(start, start + _CHUNK_ELEMENTS)
        found.append(np.flatnonzero(before[chunk] != after[chunk]) + start)
        room -= len(found[-1])
        if room < 0:
            return None
    positions = np.concatenate(found)
    counts = np.bincount(positions >> _RUN_BITS, minlength=runs)
    arrays = counts.astype("<u4"), positions.astype("<u2"), after[positions]
    return b"".join(array.tobytes() for array in arrays)


def decode(data: torch.Tensor, elements: int, dtype: torch.dtype) -> Changes | None:
    """Return the changes to a piece, or None if the bytes are not an encoding of any."""
    runs, raw = _runs(elements), as_bytes(data).numpy()
    count, rest = divmod(len(raw) - 4 * runs, 2 + dtype.itemsize)
    if rest or count <= 0 or dtype.itemsize not in _WIDTHS:
        return None
    counts = np.frombuffer(raw, "<u4", runs)
    if counts.sum(dtype=np.int64) != count:
        return None
    positions = np.repeat(np.arange(runs) << _RUN_BITS, counts)
    positions += np.frombuffer(raw, "<u2", count, 4 * runs)
    if positions.max() >= elements:
        return None
    values = data[4 * runs + 2 * count :].clone().view(dtype)  # the copy is aligned
    return Changes(torch.from_numpy(positions), as_bits(values))


def _runs(elements: int) -> int:
    return ((elements - 1) >> _RUN_BITS) + 1


def _array(tensor: torch.Tensor) -> Array:
    return as_bits(tensor).numpy()
