"""CRCs of CUDA tensors. A kernel shortens each tensor, so that few bytes reach the host."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial

import numpy as np
import torch

from tensor_registry._checksum import raw_crc
from tensor_registry._tensors.chunks import (
    CHUNK_BYTES,
    as_bytes,
    copy_bits,
    copy_to_host,
    is_row_major,
    iter_chunks,
)
from tensor_registry._tensors.memory import ALIGNMENT

Shorten = Callable[[torch.Tensor], torch.Tensor]

SHORT_BYTES = 256 << 10
"""The size at which shortening stops. Copying this much takes no longer than a kernel launch."""

SPAN_BYTES = 2 << 30
"""The most bytes for one launch, since the kernel's indices have 32 bits."""

SCRATCH_BYTES = 64 << 20
"""The size of the temporary device copy of values that are strided or misaligned."""

SAMPLE_BYTES = 32 * SHORT_BYTES + 12_347
"""The self-check's size: two passes, several programs, a partial block and a partial word."""

_WORD_BYTES = 4  # the kernel loads 32-bit words

logger = logging.getLogger("tensor_registry")
_check_lock = threading.Lock()


def handles(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def crcs(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return the CRC of each dense tensor. The caller must have synchronized their devices."""
    with suppress(torch.OutOfMemoryError):
        return _crcs(tensors, _messages)
    return _crcs(tensors, _staged)


def _crcs(
    tensors: Sequence[torch.Tensor],
    messages: Callable[[torch.Tensor], Iterator[tuple[int, torch.Tensor]]],
) -> list[int]:
    """Combine the CRCs of each tensor's runs of bytes.

    For each run, `messages` yields its size and a small tensor that has the same raw CRC.
    """
    runs = []

    def all_messages() -> Iterator[torch.Tensor]:
        for index, tensor in enumerate(tensors):
            for size, message in messages(tensor):
                runs.append((index, size))
                yield message

    parts = [raw_crc.extend(0, data) for data in copy_to_host(all_messages())]
    values = [raw_crc.START] * len(tensors)
    for (index, size), part in zip(runs, parts, strict=True):
        values[index] = raw_crc.skip(values[index], size) ^ part
    return [value ^ raw_crc.START for value in values]


def _staged(tensor: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    for chunk in iter_chunks(tensor.detach(), CHUNK_BYTES // tensor.element_size()):
        yield chunk.nbytes, chunk


def _messages(tensor: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    shorten = kernel_if_worthwhile(tensor)
    if shorten is None:
        yield from _staged(tensor)
    elif is_row_major(tensor) and _is_aligned(tensor):
        for span in iter_chunks(as_bytes(tensor), SPAN_BYTES):
            yield len(span), shorten(span)
    else:
        chunks = iter_chunks(tensor.detach(), SCRATCH_BYTES // tensor.element_size())
        yield tensor.nbytes, shorten_chunks(chunks, shorten)


def shorten_chunks(chunks: Iterable[torch.Tensor], shorten: Shorten) -> torch.Tensor:
    """Shorten the values of one or more chunks of any strides, without waiting for the device.

    The result so far has the CRC of the chunks so far, so it stands in for them before the next.
    """
    short = None
    for chunk in chunks:
        short = shorten(_joined(short, chunk))
    assert short is not None
    return short


def _joined(head: torch.Tensor | None, chunk: torch.Tensor) -> torch.Tensor:
    """Return `head` and then the chunk's bytes. Leading zeros align them, and change no raw CRC."""
    size = 0 if head is None else len(head)
    start = size + -size % ALIGNMENT
    data = torch.empty(start + chunk.nbytes, dtype=torch.uint8, device=chunk.device)
    if head is not None:
        data[: start - size].zero_()
        data[start - size : start].copy_(head)
    copy_bits(data[start:].view(chunk.dtype).view(chunk.shape), chunk)
    return data


def _is_aligned(tensor: torch.Tensor) -> bool:
    offset = int(tensor.storage_offset()) * tensor.element_size()
    return tensor.data_ptr() % _WORD_BYTES == 0 and offset % _WORD_BYTES == 0


def kernel_if_worthwhile(tensor: torch.Tensor) -> Shorten | None:
    """Return the kernel for a CUDA tensor, or None if the tensor should go through the host."""
    return kernel_for(tensor.device) if tensor.nbytes > CHUNK_BYTES else None


def kernel_for(device: torch.device) -> Shorten | None:
    """Return the kernel, or None if it does not reproduce the CPU's value on this device."""
    with _check_lock:
        return _checked_kernel(device)


@cache
def _checked_kernel(device: torch.device) -> Shorten | None:
    sample = np.frombuffer(bytearray(np.random.default_rng(0).bytes(SAMPLE_BYTES)), np.uint8)
    try:
        from tensor_registry._checksum import triton_kernel

        shorten = partial(triton_kernel.shorten, limit=SHORT_BYTES)
        short = shorten(torch.from_numpy(sample).to(device)).cpu().numpy()
        if raw_crc.extend(0, short.data) == raw_crc.extend(0, sample.data):
            return shorten
        cause = "its value is not the CPU's"
    except torch.OutOfMemoryError:
        raise  # nothing is cached, so the next digest tries again
    except Exception as error:  # Triton, its compilers and its driver share no base class
        cause = f"{type(error).__name__}: {error}"
    logger.warning(
        "tensor-registry cannot use its Triton kernel on %s (%s). Digests go through the host, "
        "which gives the same values more slowly.",
        device,
        cause,
    )
    return None
