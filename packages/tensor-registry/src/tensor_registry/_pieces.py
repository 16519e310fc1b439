"""Reads and writes a dense tensor's values in row-major order, a bounded piece at a time."""

import ctypes
from collections.abc import Iterator

import torch

from tensor_registry._parts import as_bits

PIECE_BYTES = 1 << 20
"""Small enough that a piece is still in the cache when its CRC is taken."""


def pieces(tensor: torch.Tensor, limit: int) -> Iterator[torch.Tensor]:
    """Consecutive views of at most `limit` elements. The cuts depend on the shape alone."""
    count = tensor.numel()
    if count <= max(limit, 1):
        if count:
            yield tensor
    elif rows := limit // (count // len(tensor)):
        for start in range(0, len(tensor), rows):
            yield tensor[start : start + rows]
    else:
        for index in range(len(tensor)):
            yield from pieces(tensor[index], limit)


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether the memory holds exactly the values, in row-major order."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg() or tensor.is_mkldnn)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether `memory` can show the values."""
    return tensor.is_cpu and is_packed(tensor)


def memory(tensor: torch.Tensor) -> memoryview:
    """The bytes of a plain tensor, which stays alive as long as they do."""
    # Not `numpy()`, which would forbid the storage to be resized ever after.
    array = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor  # type: ignore[attr-defined]
    return memoryview(array).cast("B")


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A packed tensor's memory, on any device."""
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_dense() if tensor.is_mkldnn else tensor


def read(tensor: torch.Tensor) -> Iterator[memoryview]:
    """The bytes of the values, in order. A plain tensor's are its own memory."""
    if is_plain(tensor):
        yield from split(memory(tensor))
        return
    for piece in pieces(as_bits(dense(tensor)), PIECE_BYTES // tensor.element_size()):
        yield memory(piece.resolve_conj().resolve_neg().contiguous().cpu())


def fill(place: torch.Tensor) -> Iterator[memoryview]:
    """Buffers for the bytes of new values, in order. Each lands when the next is asked for."""
    if is_plain(place):
        mark_changed(place)
        yield from split(memory(place))
        return
    whole = dense(place.detach())
    for piece in pieces(whole, PIECE_BYTES // place.element_size()):
        staged = torch.empty(piece.shape, dtype=piece.dtype, device="cpu")
        yield memory(staged)
        write(piece, staged)
    if place.is_mkldnn:
        write(place, whole)


def split(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES))


def mark_changed(place: torch.Tensor) -> None:
    """Let autograd know of a write that went round it."""
    if not place.is_inference():
        torch.autograd.graph.increment_version(place)


def write(place: torch.Tensor, value: torch.Tensor) -> None:
    """Copy the values bit for bit, touching only `place`'s own elements."""
    value = dense(value)
    with torch.inference_mode() if place.is_inference() else torch.no_grad():
        if place.is_mkldnn:
            place.copy_(value.to_mkldnn())
            return
        for dim, stride in enumerate(place.stride()):
            if stride == 0 and place.shape[dim] > 1:
                place, value = place.narrow(dim, 0, 1), value.narrow(dim, 0, 1)
        bits = as_bits(place), as_bits(value)
        place, value = bits if bits[0].dtype == bits[1].dtype else (place, value)
        place.copy_(value)
