"""Reads and writes a dense tensor's values in row-major order, one bounded chunk at a time."""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from tensor_registry._tensors.parts import as_bits
from tensor_registry._tensors.staging import Staging

CHUNK_BYTES = 1 << 20
"""Small enough that a chunk is still in the CPU cache when its CRC is computed."""


def iter_chunks(tensor: torch.Tensor, limit: int) -> Iterator[torch.Tensor]:
    """Yield consecutive views of at most `limit` elements. Boundaries depend only on the shape."""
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
    """Return whether the tensor's memory holds exactly its values, in row-major order."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg() or tensor.is_mkldnn)


def is_cpu_row_major(tensor: torch.Tensor) -> bool:
    """Return whether `as_memoryview` can expose the tensor's values."""
    return tensor.is_cpu and is_row_major(tensor)


def as_memoryview(tensor: torch.Tensor) -> memoryview:
    """Return the bytes of a row-major CPU tensor. The view keeps the tensor alive."""
    # `Tensor.numpy()` would permanently mark the storage as not resizable.
    array = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor  # type: ignore[attr-defined]
    return memoryview(array).cast("B")


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View a row-major tensor on any device as flat uint8."""
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)


def to_strided(tensor: torch.Tensor) -> torch.Tensor:
    """Convert an mkldnn tensor to a strided copy, and return any other tensor unchanged."""
    return tensor.to_dense() if tensor.is_mkldnn else tensor


def to_row_major(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values in row-major order on the same device, copying only if needed."""
    return as_bits(tensor).resolve_conj().resolve_neg().contiguous()


def read_chunks(tensor: torch.Tensor) -> Iterator[memoryview]:
    """Yield the bytes of the values in order. The caller must have synchronized the device.

    A row-major CPU tensor yields its own memory. Any other tensor yields staging buffers, each of
    which is valid only until the next is requested.
    """
    if is_cpu_row_major(tensor):
        yield from split_buffer(as_memoryview(tensor))
    else:
        yield from copy_to_host(
            iter_chunks(to_strided(tensor.detach()), CHUNK_BYTES // tensor.element_size())
        )


def copy_to_host(tensors: Iterable[torch.Tensor]) -> Iterator[memoryview]:
    """Yield the bytes of each small tensor's values, while the next tensor is being copied."""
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
    """Yield buffers for the caller to fill with new values, in order.

    The values have reached `destination` once the iterator is exhausted.
    """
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
    """Yield a tensor to write in chunks. `destination` has its values after the block."""
    view = to_strided(destination.detach())
    yield view
    if destination.is_mkldnn:
        copy_bits(destination, view)


def split_buffer(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))


def bump_version(destination: torch.Tensor) -> None:
    """Tell autograd about a write that bypassed it."""
    if not destination.is_inference():
        torch.autograd.graph.increment_version(destination)


def copy_bits(destination: torch.Tensor, value: torch.Tensor, non_blocking: bool = False) -> None:
    """Copy values bit for bit, writing only the elements of `destination`."""
    value = to_strided(value)
    with torch.inference_mode() if destination.is_inference() else torch.no_grad():
        if destination.is_mkldnn:
            destination.copy_(value.to_mkldnn())
            return
        # torch does not write to an expanded tensor, so write each repeated element once.
        for dim, stride in enumerate(destination.stride()):
            if stride == 0 and destination.shape[dim] > 1:
                destination, value = destination.narrow(dim, 0, 1), value.narrow(dim, 0, 1)
        destination_bits, value_bits = as_bits(destination), as_bits(value)
        if destination_bits.dtype == value_bits.dtype:
            destination, value = destination_bits, value_bits
        if not _needs_temporaries(destination, value):
            destination.copy_(value, non_blocking)
            return
        limit = CHUNK_BYTES // destination.element_size()
        for destination_chunk, value_chunk in zip(
            iter_chunks(destination, limit), iter_chunks(value, limit), strict=True
        ):
            destination_chunk.copy_(value_chunk, non_blocking)


def _needs_temporaries(destination: torch.Tensor, value: torch.Tensor) -> bool:
    """Return whether torch would make a full contiguous copy, as it does between devices."""
    return destination.device != value.device and not (
        is_row_major(destination) and is_row_major(value)
    )
