"""CRC-64/NVME of dense tensors and of other long runs of bytes."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from awscrt.checksums import combine_crc64nvme, crc64nvme

from tensor_registry._checksum import gpu
from tensor_registry._checksum.threads import mapping
from tensor_registry._tensors import streams
from tensor_registry._tensors.chunks import dense, is_plain, memory, pieces, read

T = TypeVar("T")

SPAN_BYTES = 16 << 20
"""A thread's unit of work."""

_MOST_THREADS = 8  # about as many as it takes to fill the memory bus


class Span(NamedTuple):
    """A part of the bytes of `name`, and how to take its CRC."""

    name: str
    size: int
    crc: Callable[[], int]


def spell(value: int) -> str:
    return f"{value:016x}"


def crc(tensor: torch.Tensor, value: int = 0) -> int:
    """Continue the CRC `value` over a dense tensor."""
    streams.wait_for([tensor])
    if gpu.takes(tensor):
        return int(combine_crc64nvme(value, *gpu.crcs([tensor]), tensor.nbytes))
    return _on_the_host(tensor, value)


def _on_the_host(tensor: torch.Tensor, value: int = 0) -> int:
    return crc_of([memory(tensor)] if is_plain(tensor) else read(tensor), value)


def crc_of(buffers: Iterable[bytes | memoryview], value: int = 0) -> int:
    for buffer in buffers:
        value = crc64nvme(buffer, value)
    return value


def pump(buffers: Iterable[memoryview], move: Callable[[memoryview], object]) -> int:
    """Have `move` fill or send each buffer, and give the CRC of what they then hold."""
    value = 0
    for buffer in buffers:
        move(buffer)
        value = crc64nvme(buffer, value)
    return value


def digests(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """The digest of each dense tensor, taken on its GPU or on several threads."""
    streams.wait_for(tensors.values())
    on_gpus = {name: tensor for name, tensor in tensors.items() if gpu.takes(tensor)}
    spans = [
        Span(name, piece.nbytes, partial(_on_the_host, piece))
        for name, tensor in tensors.items()
        if name not in on_gpus
        for piece in pieces(dense(tensor.detach()), SPAN_BYTES // tensor.element_size())
    ]
    values = gpu.crcs(list(on_gpus.values()))
    return join(tensors, spans) | dict(zip(on_gpus, map(spell, values), strict=True))


def join(names: Iterable[str], spans: Sequence[Span]) -> dict[str, str]:
    """The digest of each name, from its spans in order, taken on several threads."""
    work = list(batches(spans, lambda span: span.size, SPAN_BYTES // 2))
    threads = min(len(work), _MOST_THREADS, _cores())
    if threads < 2:
        return combine(names, spans, crcs(spans))
    with mapping(crcs, work, threads) as results:
        return combine(names, spans, [value for values in results for value in values])


def combine(names: Iterable[str], spans: Iterable[Span], values: Iterable[int]) -> dict[str, str]:
    joined = dict.fromkeys(names, 0)
    for span, value in zip(spans, values, strict=True):
        joined[span.name] = combine_crc64nvme(joined[span.name], value, span.size)
    return {name: spell(value) for name, value in joined.items()}


def crcs(spans: Sequence[Span]) -> list[int]:
    return [span.crc() for span in spans]


def batches(items: Sequence[T], size_of: Callable[[T], int], least: int) -> Iterator[Sequence[T]]:
    """Consecutive items, as few at a time as make up `least` bytes."""
    start = size = 0
    for stop, item in enumerate(items, 1):
        size += size_of(item)
        if size >= least or stop == len(items):
            yield items[start:stop]
            start, size = stop, 0


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
