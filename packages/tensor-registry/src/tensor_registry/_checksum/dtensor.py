"""The CRC of a full DTensor, computed from its shards without gathering them.

The raw CRC is linear. Each rank therefore computes the raw CRC of a tensor that is zero outside its
shard, skipping the zeros in logarithmic time, and the ranks' results are XORed.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, product, starmap
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from tensor_registry._checksum import gpu
from tensor_registry._checksum.crc import tensor_crc
from tensor_registry._checksum.raw_crc import START, extend, skip
from tensor_registry._errors import RegistryError
from tensor_registry._tensors import boxes, groups, streams
from tensor_registry._tensors.chunks import copy_bits, read_chunks
from tensor_registry._tensors.parts import as_bits
from tensor_registry._tensors.shards import Indices, local_indices, require_shape

_OK, _REPLICAS_DIFFER, _UNREADABLE = range(3)
_ERRORS = {
    _REPLICAS_DIFFER: "this DTensor's replicas hold different values, so it has no one digest. "
    "Compare digest(tensor.to_local()) between ranks to find the stale one.",
    _UNREADABLE: "another rank could not read its shard of this DTensor. Its error has the cause.",
}


def full_tensor_crc(tensor: Any, as_dense: Callable[[torch.Tensor], torch.Tensor]) -> int:
    """Return the full tensor's CRC. This is a collective: if one rank raises, all of them do."""
    if tensor.device_mesh.get_coordinate() is None:
        raise RegistryError("this rank is not in the DTensor's mesh, so it cannot digest it.")
    if any(placement.is_partial() for placement in tensor.placements):
        raise RegistryError(
            "this DTensor holds partial values, which have yet to be reduced. Redistribute it "
            "first, or use digest(tensor.to_local())."
        )
    try:
        with torch.no_grad():
            local_crc = _local_crc(as_dense(tensor.to_local()), tensor.shape, local_indices(tensor))
    except RegistryError:
        _combine(0, _UNREADABLE, tensor)
        raise
    total, status = _combine(local_crc, _OK, tensor)
    if status != _OK:
        raise RegistryError(_ERRORS[status])
    return total ^ skip(START, math.prod(tensor.shape) * tensor.dtype.itemsize) ^ START


def _combine(value: int, status: int, tensor: Any) -> tuple[int, int]:
    """XOR the shards' CRCs over the mesh, and return the total with the worst rank's status."""
    mesh = tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        group = mesh.get_group(axis)
        contribution = torch.from_numpy(np.array([value, status], np.uint64).view(np.int64))
        contribution = contribution.to(groups.message_device(group, [tensor.device]))
        gathered = [torch.empty_like(contribution) for _ in range(mesh.size(axis))]
        dist.all_gather(gathered, contribution, group)
        values, statuses = torch.stack(gathered).cpu().numpy().view(np.uint64).T
        status = int(statuses.max())
        if not placement.is_replicate():
            value = int(np.bitwise_xor.reduce(values))
        elif (values != values[0]).any():
            status = max(status, _REPLICAS_DIFFER)
    return value, status


def _local_crc(shard: torch.Tensor, shape: torch.Size, local: list[Indices]) -> int:
    """Return the raw CRC of a tensor of `shape` that is zero outside this rank's shard."""
    require_shape(shard, local)
    if shard.numel() == 0:
        return 0
    width = shard.element_size()
    (_, stop), *others = islice(_runs(shape, local), 2)
    if not others:  # one run, such as FSDP's rows, which a GPU can digest in place
        return skip(tensor_crc(shard, START) ^ START, (math.prod(shape) - stop) * width)
    streams.wait_for([shard])
    with suppress(torch.OutOfMemoryError):
        if gpu.handles(shard) and (shorten := gpu.kernel_if_worthwhile(shard)):
            rows = range(local[0][0].start, local[0][-1].stop)
            span = (rows.start, rows.stop), *boxes.whole(shape[1:])
            chunks = boxes.split(span, gpu.SCRATCH_BYTES // width)
            short = gpu.shorten_chunks((_padded(shard, local, box) for box in chunks), shorten)
            later_bytes = (shape[0] - rows.stop) * math.prod(shape[1:]) * width
            return skip(tensor_crc(short, START) ^ START, later_bytes)
    return _host_crc(shard, shape, local)


def _padded(shard: torch.Tensor, local: list[Indices], box: boxes.Box) -> torch.Tensor:
    """Return one box of the tensor that is zero outside this rank's shard."""
    padded = shard.new_empty(boxes.shape_of(box))
    as_bits(padded).zero_()
    for slices in product(*map(_overlaps, starmap(range, box), local)):
        in_box, in_shard = zip(*slices, strict=True)
        copy_bits(padded[in_box], shard[in_shard])
    return padded


def _overlaps(window: range, indices: Indices) -> Iterator[tuple[slice, slice]]:
    """Yield where each run of a dimension's indices lies in `window`, and in the shard."""
    position = 0
    for run in indices:
        start, stop = max(run.start, window.start), min(run.stop, window.stop)
        if start < stop:
            shift = position - run.start
            yield (
                slice(start - window.start, stop - window.start),
                slice(start + shift, stop + shift),
            )
        position += len(run)


def _host_crc(shard: torch.Tensor, shape: torch.Size, local: list[Indices]) -> int:
    """Return `_local_crc` of a shard of several runs, skipping the zeros between them."""
    width = shard.element_size()
    buffers, buffer = read_chunks(shard), memoryview(b"")
    value = position = 0
    for start, stop in _runs(shape, local):
        value, position = skip(value, start * width - position), start * width
        while position < stop * width:
            buffer = buffer or next(buffers)
            size = min(len(buffer), stop * width - position)
            value = extend(value, buffer[:size])
            buffer, position = buffer[size:], position + size
    return skip(value, math.prod(shape) * width - position)


def _runs(shape: tuple[int, ...], local: list[Indices], base: int = 0) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each run of the flattened full tensor that a rank holds."""
    if not shape:
        yield base, base + 1
        return
    step = math.prod(shape[1:])
    has_full_rows = math.prod(sum(map(len, indices)) for indices in local[1:]) == step
    for run in local[0]:
        if has_full_rows:
            yield base + run.start * step, base + run.stop * step
        else:
            for row in run:
                yield from _runs(shape[1:], local[1:], base + row * step)
