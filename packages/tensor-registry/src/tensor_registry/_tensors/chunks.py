"""Reads and writes a dense tensor's values in row-major order, a bounded piece at a time."""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from tensor_registry._tensors.parts import as_bits
from tensor_registry._tensors.staging import Staging

CHUNK_BYTES = 1 << 20
"""Small enough that a piece is still in the cache when its CRC is taken."""


def iter_chunks(tensor: torch.Tensor, limit: int) -> Iterator[torch.Tensor]:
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
            yield from iter_chunks(tensor[index], limit)


def is_row_major(tensor: torch.Tensor) -> bool:
    """Whether the memory holds exactly the values, in row-major order."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg() or tensor.is_mkldnn)


def is_cpu_row_major(tensor: torch.Tensor) -> bool:
    """Whether `memory` can show the values."""
    return tensor.is_cpu and is_row_major(tensor)


def as_memoryview(tensor: torch.Tensor) -> memoryview:
    """The bytes of a plain tensor, which stays alive as long as they do."""
    # Not `numpy()`, which would forbid the storage to be resized ever after.
    array = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor  # type: ignore[attr-defined]
    return memoryview(array).cast("B")


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A packed tensor's memory, on any device."""
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)


def to_strided(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_dense() if tensor.is_mkldnn else tensor


def to_row_major(tensor: torch.Tensor) -> torch.Tensor:
    """The values in row-major order, on their own device. A copy, unless they are so already."""
    return as_bits(tensor).resolve_conj().resolve_neg().contiguous()


def read_chunks(tensor: torch.Tensor) -> Iterator[memoryview]:
    """The bytes of the values, in order. A plain tensor's are its own memory.

    Any other's last until the next are asked for. The caller has waited for the device.
    """
    if is_cpu_row_major(tensor):
        yield from split_buffer(as_memoryview(tensor))
    else:
        yield from copy_to_host(
            iter_chunks(to_strided(tensor.detach()), CHUNK_BYTES // tensor.element_size())
        )


def copy_to_host(tensors: Iterable[torch.Tensor]) -> Iterator[memoryview]:
    """The bytes of each tensor's values, while the next one's are on their way."""
    with Staging() as staging:

        def start(tensor: torch.Tensor) -> tuple[torch.Tensor, Callable[[], None]]:
            # torch would conjugate a GPU's values on the host, before they have arrived.
            values = tensor if tensor.is_cpu else to_row_major(tensor)
            buffer = staging.take(values)
            return buffer, staging.start(copy_bits, buffer, values)

        copies = map(start, tensors)
        upcoming = next(copies, None)
        while upcoming:
            (buffer, wait), upcoming = upcoming, next(copies, None)
            wait()
            yield as_memoryview(buffer)


def fill_chunks(destination: torch.Tensor) -> Iterator[memoryview]:
    """Buffers for the bytes of new values, in order. They have landed once it is exhausted."""
    if is_cpu_row_major(destination):
        bump_version(destination)
        yield from split_buffer(as_memoryview(destination))
        return
    with writable_view(destination) as view, Staging() as staging:
        for chunk in iter_chunks(view, CHUNK_BYTES // destination.element_size()):
            buffer = staging.take(chunk)
            yield as_memoryview(buffer)
            staging.start(copy_bits, chunk, buffer)


@contextmanager
def writable_view(destination: torch.Tensor) -> Iterator[torch.Tensor]:
    """A tensor that can be written in pieces. Its values are `place`'s when the block ends."""
    view = to_strided(destination.detach())
    yield view
    if destination.is_mkldnn:
        copy_bits(destination, view)


def split_buffer(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))


def bump_version(destination: torch.Tensor) -> None:
    """Let autograd know of a write that went round it."""
    if not destination.is_inference():
        torch.autograd.graph.increment_version(destination)


def copy_bits(destination: torch.Tensor, value: torch.Tensor, non_blocking: bool = False) -> None:
    """Copy the values bit for bit, touching only `place`'s own elements."""
    value = to_strided(value)
    with torch.inference_mode() if destination.is_inference() else torch.no_grad():
        if destination.is_mkldnn:
            destination.copy_(value.to_mkldnn())
            return
        for dim, stride in enumerate(destination.stride()):
            if stride == 0 and destination.shape[dim] > 1:
                destination, value = destination.narrow(dim, 0, 1), value.narrow(dim, 0, 1)
        bits = as_bits(destination), as_bits(value)
        destination, value = bits if bits[0].dtype == bits[1].dtype else (destination, value)
        if not _needs_temporaries(destination, value):
            destination.copy_(value, non_blocking)
            return
        limit = CHUNK_BYTES // destination.element_size()
        for destination_chunk, value_chunk in zip(
            iter_chunks(destination, limit), iter_chunks(value, limit), strict=True
        ):
            destination_chunk.copy_(value_chunk, non_blocking)


def _needs_temporaries(destination: torch.Tensor, value: torch.Tensor) -> bool:
    """Between devices, torch first makes a contiguous copy of a whole strided tensor."""
    return destination.device != value.device and not (
        is_row_major(destination) and is_row_major(value)
    )
