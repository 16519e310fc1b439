"""Works out which elements of a DTensor this rank holds, without communicating."""

import math
from collections.abc import Sequence
from itertools import accumulate, product
from typing import Any

import torch

from tensor_registry import _private
from tensor_registry._errors import RegistryError
from tensor_registry._tensors import boxes
from tensor_registry._tensors.boxes import Box

Indices = list[range]
"""The indices of one dimension that a rank holds, in order."""


def require_shape(shard: torch.Tensor, local: Sequence[Indices]) -> None:
    expected = [sum(map(len, indices)) for indices in local]
    if list(shard.shape) != expected and (shard.numel() or math.prod(expected)):
        raise RegistryError(
            f"this DTensor's shard has shape {list(shard.shape)}, where its placements give "
            f"{expected}. Pass shape= and stride= to DTensor.from_local for uneven shards."
        )


def blocks(shard: torch.Tensor, local: Sequence[Indices]) -> list[tuple[Box, torch.Tensor]]:
    """Split a shard into the views that are each one box of the full tensor."""
    require_shape(shard, local)
    if not shard.numel():
        return []
    if all(len(indices) == 1 for indices in local):
        return [(tuple([(run.start, run.stop) for (run,) in local]), shard)]
    dims = [list(zip(runs, accumulate(map(len, runs)), strict=True)) for runs in local]
    found = []
    for choice in product(*dims):
        in_shard = tuple((stop - len(run), stop) for run, stop in choice)
        view = boxes.select(shard, boxes.whole(shard.shape), in_shard)
        found.append((tuple((run.start, run.stop) for run, _ in choice), view))
    return found


def local_indices(tensor: Any) -> list[Indices]:
    mesh = tensor.device_mesh
    local = [[range(size)] for size in tensor.shape]
    for placement, rank, ranks in zip(
        tensor.placements, mesh.get_coordinate(), mesh.shape, strict=True
    ):
        if not placement.is_replicate():
            dim, blocks = _private.shard_dim_and_blocks(placement)
            local[dim] = [
                run
                for block in range(blocks)
                for run in _take_chunk(_take_chunk(local[dim], block, blocks), rank, ranks)
            ]
    return local


def _take_chunk(indices: Indices, index: int, count: int) -> Indices:
    """Return chunk `index` of `count`. As in `torch.chunk`, the last may be short or empty."""
    size = (sum(map(len, indices)) + count - 1) // count
    start, taken = index * size, []
    for run in indices:
        taken.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in taken if run]
