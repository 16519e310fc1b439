"""The CRC of a whole DTensor, from its shards where they lie.

Without its initial and final inversions a CRC is linear. So each rank takes that of a tensor that
is zero outside its shard, stepping over the zeros in logarithmic time, and the results are XORed.
"""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from tensor_registry import _private
from tensor_registry._checksum.crc import crc
from tensor_registry._checksum.raw_crc import START, extend, skip
from tensor_registry._errors import RegistryError
from tensor_registry._tensors import streams
from tensor_registry._tensors.chunks import read

_SOUND, _REPLICAS_DIFFER, _UNREADABLE = range(3)
_FAULTS = {
    _REPLICAS_DIFFER: "this DTensor's replicas hold different values, so it has no one digest. "
    "Compare digest(tensor.to_local()) between ranks to find the stale one.",
    _UNREADABLE: "another rank could not read its shard of this DTensor. Its error has the cause.",
}

Indices = list[range]
"""Those of one dimension that a rank holds, in order."""


def whole_crc(tensor: Any, as_dense: Callable[[torch.Tensor], torch.Tensor]) -> int:
    """A collective over the tensor's mesh. When one rank raises, all do."""
    if tensor.device_mesh.get_coordinate() is None:
        raise RegistryError("this rank is not in the DTensor's mesh, so it cannot digest it.")
    if any(placement.is_partial() for placement in tensor.placements):
        raise RegistryError(
            "this DTensor holds partial values, which have yet to be reduced. Redistribute it "
            "first, or use digest(tensor.to_local())."
        )
    try:
        with torch.no_grad():
            share = _share(as_dense(tensor.to_local()), tensor.shape, _held_indices(tensor))
    except RegistryError:
        _combine(0, _UNREADABLE, tensor)
        raise
    total, status = _combine(share, _SOUND, tensor)
    if status != _SOUND:
        raise RegistryError(_FAULTS[status])
    return total ^ skip(START, math.prod(tensor.shape) * tensor.dtype.itemsize) ^ START


def _combine(value: int, status: int, tensor: Any) -> tuple[int, int]:
    mesh = tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        ours = torch.from_numpy(np.array([value, status], np.uint64).view(np.int64))
        ours = ours.to(mesh.device_type)
        everyone = [torch.empty_like(ours) for _ in range(mesh.size(axis))]
        dist.all_gather(everyone, ours, mesh.get_group(axis))
        values, statuses = torch.stack(everyone).cpu().numpy().view(np.uint64).T
        status = int(statuses.max())
        if not placement.is_replicate():
            value = int(np.bitwise_xor.reduce(values))
        elif (values != values[0]).any():
            status = max(status, _REPLICAS_DIFFER)
    return value, status


def _held_indices(tensor: Any) -> list[Indices]:
    mesh = tensor.device_mesh
    held = [[range(size)] for size in tensor.shape]
    for placement, rank, ranks in zip(
        tensor.placements, mesh.get_coordinate(), mesh.shape, strict=True
    ):
        if not placement.is_replicate():
            dim, blocks = _private.sharding(placement)
            held[dim] = [
                run
                for block in range(blocks)
                for run in _chunk(_chunk(held[dim], block, blocks), rank, ranks)
            ]
    return held


def _chunk(indices: Indices, index: int, count: int) -> Indices:
    """As `torch.chunk` cuts: the last chunks may be short or empty."""
    size = -(-sum(map(len, indices)) // count)
    start, taken = index * size, []
    for run in indices:
        taken.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in taken if run]


def _share(shard: torch.Tensor, shape: torch.Size, held: list[Indices]) -> int:
    expected = [sum(map(len, indices)) for indices in held]
    if shard.numel() == 0 == math.prod(expected):
        return 0
    if list(shard.shape) != expected:
        raise RegistryError(
            f"this DTensor's shard has shape {list(shard.shape)}, where its placements give "
            f"{expected}. Pass shape= and stride= to DTensor.from_local for uneven shards."
        )
    width = shard.element_size()
    (_, stop), *others = islice(_runs(shape, held), 2)
    if not others:  # as with FSDP's rows, which a GPU can then digest where they lie
        return skip(crc(shard, START) ^ START, (math.prod(shape) - stop) * width)
    streams.wait_for([shard])
    buffers, buffer = read(shard), memoryview(b"")
    value = position = 0
    for start, stop in _runs(shape, held):
        value, position = skip(value, start * width - position), start * width
        while position < stop * width:
            buffer = buffer or next(buffers)
            size = min(len(buffer), stop * width - position)
            value = extend(value, buffer[:size])
            buffer, position = buffer[size:], position + size
    return skip(value, math.prod(shape) * width - position)


def _runs(shape: tuple[int, ...], held: list[Indices], base: int = 0) -> Iterator[tuple[int, int]]:
    """The stretches of the flattened whole that a rank holds."""
    if not shape:
        yield base, base + 1
        return
    step = math.prod(shape[1:])
    rows_are_whole = math.prod(sum(map(len, indices)) for indices in held[1:]) == step
    for run in held[0]:
        if rows_are_whole:
            yield base + run.start * step, base + run.stop * step
        else:
            for row in run:
                yield from _runs(shape[1:], held[1:], base + row * step)
