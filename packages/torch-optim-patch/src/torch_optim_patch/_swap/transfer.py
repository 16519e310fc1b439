"""Moves a bucket's shards to their owners and back, by one all-to-all for each mesh dimension.

The data crosses the mesh one dimension at a time, so only the mesh's own process groups are needed.
A parameter travels as bytes: its shards in order, each with all of its tensors end to end. So any
dtypes and placements share a bucket, and the data of neighboring shards is one slice.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from math import prod

import torch
from torch import Tensor

from torch_optim_patch._sharding.layout import Box, box_numel, ceil_div
from torch_optim_patch._sharding.ranks import Coordinate, Ranks
from torch_optim_patch._sharding.shard import Shard

_ALIGNMENT = 16  # the widest dtype's size, since bytes can be viewed only at its multiples


class Parcel:
    """Tensors that are sharded alike, such as a parameter and its gradient, and their owner."""

    def __init__(self, shard: Shard, owner: Coordinate, local: Sequence[Tensor]) -> None:
        self.shard, self.owner, self.local = shard, owner, local

    def byte_range(self, prefix: Coordinate) -> range:
        """Return the bytes of the shards whose ranks' coordinates start with `prefix`."""
        first, count = 0, len(self.shard.layout.boxes)
        sizes = zip(prefix, self.shard.mesh.shape, self.shard.sharded_mesh_dims, strict=False)
        for position, size, is_sharded in sizes:
            if is_sharded:
                count //= size
                first += position * count
        return range(self._offsets[first], self._offsets[first + count])

    def views(self, data: Tensor, boxes: Sequence[Box]) -> Iterator[tuple[int, Box, Tensor]]:
        """Yield each tensor's index, box and view within the bytes of some consecutive shards."""
        start = 0
        for box in boxes:
            for i, like in enumerate(self.local):
                if size := box_numel(box) * like.element_size():
                    values = data[start : start + size].view(like.dtype)
                    yield i, box, values.view([len(span) for span in box])
                    start += _padded(size)

    @cached_property
    def _offsets(self) -> list[int]:
        sizes = (
            sum(_padded(box_numel(box) * like.element_size()) for like in self.local)
            for box in self.shard.layout.boxes
        )
        return list(accumulate(sizes, initial=0))


def to_owners(parcels: Sequence[Parcel], ranks: Ranks) -> dict[int, list[Tensor]]:
    """Return the full tensors of the parcels that this rank owns, by index. A collective."""
    here = ranks.coordinate
    held: dict[int, list[Tensor]] = {}
    for i, parcel in enumerate(parcels):
        dims = zip(here, parcel.owner, parcel.shard.sharded_mesh_dims, strict=True)
        if all(is_sharded or mine == owners for mine, owners, is_sharded in dims):
            held[i] = [_pack(parcel, [parcel.shard.box], parcel.local, ranks.device)]

    for dim, group in reversed(list(enumerate(ranks.groups))):
        if not any(parcel.shard.sharded_mesh_dims[dim] for parcel in parcels):
            continue
        moving = [i for i in held if parcels[i].shard.sharded_mesh_dims[dim]]
        arriving = [i for i in moving if parcels[i].owner[dim] == here[dim]]
        peers = range(group.size())
        outgoing: list[list[Tensor]] = [[] for _ in peers]
        for i in moving:
            outgoing[parcels[i].owner[dim]] += held.pop(i)
        sizes = [[len(parcels[i].byte_range((*here[:dim], p))) for i in arriving] for p in peers]
        received = ranks.all_to_all(dim, outgoing, sizes)
        held |= {i: [row[k] for row in received] for k, i in enumerate(arriving)}
        held = dict(sorted(held.items()))
    return {i: _assemble(parcels[i], held.pop(i)) for i in list(held)}


def from_owners(parcels: Sequence[Parcel], full: dict[int, list[Tensor]], ranks: Ranks) -> None:
    """Overwrite each parcel's local tensors from its owner's `full` ones, and empty `full`.

    A collective.
    """
    here = ranks.coordinate
    held = {
        i: _pack(parcels[i], parcels[i].shard.layout.boxes, full.pop(i), ranks.device, slices=True)
        for i in sorted(full)
    }
    for dim, group in enumerate(ranks.groups):
        peers = range(group.size())
        outgoing: list[list[Tensor]] = [[] for _ in peers]
        for i in sorted(held):
            start = parcels[i].byte_range(here[:dim]).start
            for peer in peers:
                span = parcels[i].byte_range((*here[:dim], peer))
                outgoing[peer].append(held[i][span.start - start : span.stop - start])
        held.clear()
        arriving: list[list[int]] = [[] for _ in peers]
        for i, parcel in enumerate(parcels):
            if parcel.owner[dim + 1 :] == here[dim + 1 :]:
                arriving[parcel.owner[dim]].append(i)
        sizes = [[len(parcels[i].byte_range(here[: dim + 1])) for i in row] for row in arriving]
        for indices, row in zip(arriving, ranks.all_to_all(dim, outgoing, sizes), strict=True):
            held.update(zip(indices, row, strict=True))
    for i, data in held.items():
        for k, _, values in parcels[i].views(data, [parcels[i].shard.box]):
            parcels[i].local[k].copy_(values)


def _pack(
    parcel: Parcel,
    boxes: Sequence[Box],
    tensors: Sequence[Tensor],
    device: torch.device,
    *,
    slices: bool = False,
) -> Tensor:
    """Return the bytes of some shards. With `slices`, they are taken from full tensors."""
    sizes = (_padded(box_numel(box) * like.element_size()) for box in boxes for like in tensors)
    data = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    for i, box, view in parcel.views(data, boxes):
        view.copy_(tensors[i][_index(box)] if slices else tensors[i])
    return data


def _assemble(parcel: Parcel, pieces: list[Tensor]) -> list[Tensor]:
    layout = parcel.shard.layout
    full = [like.new_empty(layout.shape) for like in parcel.local]
    if prod(layout.shape):
        for i, box, view in parcel.views(torch.cat(pieces), layout.boxes):
            full[i][_index(box)].copy_(view)
    return full


def _index(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in box)


def _padded(size: int) -> int:
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT
