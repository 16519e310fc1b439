"""Reads and writes a dense tensor's values in row-major order, a bounded piece at a time."""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from tensor_registry._tensors.parts import as_bits
from tensor_registry._tensors.staging import Staging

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


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """The values in row-major order, on their own device. A copy, unless they are so already."""
    return as_bits(tensor).resolve_conj().resolve_neg().contiguous()


def read(tensor: torch.Tensor) -> Iterator[memoryview]:
    """The bytes of the values, in order. A plain tensor's are its own memory.

    Any other's last until the next are asked for. The caller has waited for the device.
    """
    if is_plain(tensor):
        yield from split(memory(tensor))
    else:
        yield from download(pieces(dense(tensor.detach()), PIECE_BYTES // tensor.element_size()))


def download(small: Iterable[torch.Tensor]) -> Iterator[memoryview]:
    """The bytes of each tensor's values, while the next one's are on their way."""
    with Staging() as staging:

        def start(tensor: torch.Tensor) -> tuple[torch.Tensor, Callable[[], None]]:
            # torch would conjugate a GPU's values on the host, before they have arrived.
            values = tensor if tensor.is_cpu else packed(tensor)
            buffer = staging.take(values)
            return buffer, staging.start(write, buffer, values)

        copies = map(start, small)
        following = next(copies, None)
        while following:
            (buffer, wait), following = following, next(copies, None)
            wait()
            yield memory(buffer)


def fill(place: torch.Tensor) -> Iterator[memoryview]:
    """Buffers for the bytes of new values, in order. They have landed once it is exhausted."""
    if is_plain(place):
        mark_changed(place)
        yield from split(memory(place))
        return
    with editing(place) as whole, Staging() as staging:
        for piece in pieces(whole, PIECE_BYTES // place.element_size()):
            buffer = staging.take(piece)
            yield memory(buffer)
            staging.start(write, piece, buffer)


@contextmanager
def editing(place: torch.Tensor) -> Iterator[torch.Tensor]:
    """A tensor that can be written in pieces. Its values are `place`'s when the block ends."""
    whole = dense(place.detach())
    yield whole
    if place.is_mkldnn:
        write(place, whole)


def split(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES))


def mark_changed(place: torch.Tensor) -> None:
    """Let autograd know of a write that went round it."""
    if not place.is_inference():
        torch.autograd.graph.increment_version(place)


def write(place: torch.Tensor, value: torch.Tensor, non_blocking: bool = False) -> None:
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
        if not _needs_temporaries(place, value):
            place.copy_(value, non_blocking)
            return
        limit = PIECE_BYTES // place.element_size()
        for ours, theirs in zip(pieces(place, limit), pieces(value, limit), strict=True):
            ours.copy_(theirs, non_blocking)


def _needs_temporaries(place: torch.Tensor, value: torch.Tensor) -> bool:
    """Between devices, torch first makes a contiguous copy of a whole strided tensor."""
    return place.device != value.device and not (is_packed(place) and is_packed(value))
