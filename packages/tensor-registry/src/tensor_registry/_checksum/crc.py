"""CRC-64/NVME of dense tensors and of other long runs of bytes."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from awscrt.checksums import combine_crc64nvme, crc64nvme

from tensor_registry._checksum import gpu
from tensor_registry._checksum.threads import thread_map
from tensor_registry._tensors import streams
from tensor_registry._tensors.chunks import (
    as_memoryview,
    is_cpu_row_major,
    iter_chunks,
    read_chunks,
    to_strided,
)

T = TypeVar("T")

SPAN_BYTES = 16 << 20
"""The number of bytes that a thread takes at a time."""

_SMALL_BYTES = 256 << 10  # handing this much to a thread takes longer than its CRC
_MAX_THREADS = 8  # about as many as it takes to fill the memory bus


class Span(NamedTuple):
    """A run of the bytes of the tensor `name`, and a function that computes the run's CRC."""

    name: str
    size: int
    crc: Callable[[], int]


Part = tuple[str, int, int]
"""The name, size and CRC of a span."""


def to_hex(value: int) -> str:
    return f"{value:016x}"


def tensor_crc(tensor: torch.Tensor, value: int = 0) -> int:
    """Continue the CRC `value` over a dense tensor's values."""
    streams.wait_for([tensor])
    if gpu.handles(tensor):
        return int(combine_crc64nvme(value, *gpu.crcs([tensor]), tensor.nbytes))
    return host_crc(tensor, value)


def host_crc(tensor: torch.Tensor, value: int = 0) -> int:
    return buffers_crc(
        [as_memoryview(tensor)] if is_cpu_row_major(tensor) else read_chunks(tensor), value
    )


def buffers_crc(buffers: Iterable[bytes | memoryview], value: int = 0) -> int:
    for buffer in buffers:
        value = crc64nvme(buffer, value)
    return value


def transfer_with_crc(buffers: Iterable[memoryview], move: Callable[[memoryview], object]) -> int:
    """Call `move` to fill or send each buffer, and return the CRC of the buffers' contents."""
    value = 0
    for buffer in buffers:
        move(buffer)
        value = crc64nvme(buffer, value)
    return value


def digests(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Return the digest of each dense tensor, computed on its GPU or on several threads."""
    streams.wait_for(tensors.values())
    on_gpus = {name: tensor for name, tensor in tensors.items() if gpu.handles(tensor)}
    small = {
        name: to_hex(crc64nvme(as_memoryview(tensor)))
        for name, tensor in tensors.items()
        if is_cpu_row_major(tensor) and tensor.nbytes <= _SMALL_BYTES
    }
    spans = [
        Span(name, chunk.nbytes, partial(host_crc, chunk))
        for name, tensor in tensors.items()
        if name not in on_gpus and name not in small
        for chunk in iter_chunks(to_strided(tensor.detach()), SPAN_BYTES // tensor.element_size())
    ]
    values = map(to_hex, gpu.crcs(list(on_gpus.values())))
    return span_digests(tensors, spans) | small | dict(zip(on_gpus, values, strict=True))


def span_digests(names: Iterable[str], spans: Sequence[Span]) -> dict[str, str]:
    """Return each name's digest, computing the CRCs of its spans on several threads."""
    work = list(batches(spans, lambda span: span.size, SPAN_BYTES // 2))
    threads = min(len(work), _MAX_THREADS, _available_cores())
    empty = dict.fromkeys(names, to_hex(0))
    if threads < 2:
        return empty | combine(_parts(spans))
    with thread_map(_parts, work, threads) as results:
        return empty | combine(part for parts in results for part in parts)


def combine(parts: Iterable[Part]) -> dict[str, str]:
    """Return each name's digest, given its parts in order."""
    joined: dict[str, int] = {}
    for name, size, value in parts:
        joined[name] = combine_crc64nvme(joined[name], value, size) if name in joined else value
    return {name: to_hex(value) for name, value in joined.items()}


def _parts(spans: Sequence[Span]) -> list[Part]:
    return [(span.name, span.size, span.crc()) for span in spans]


def batches(
    items: Sequence[T], size_of: Callable[[T], int], min_bytes: int
) -> Iterator[Sequence[T]]:
    """Yield consecutive items, in the smallest batches that reach `min_bytes`."""
    start = size = 0
    for stop, item in enumerate(items, 1):
        size += size_of(item)
        if size >= min_bytes or stop == len(items):
            yield items[start:stop]
            start, size = stop, 0


def _available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
