"""How a tensor is cut into shards: plain arithmetic, which any rank can do for every rank."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from math import prod
from typing import NamedTuple

Box = tuple[range, ...]
"""The indices that a shard holds in each dimension."""


class Split(NamedTuple):
    """What one dimension of the device mesh does to a tensor."""

    dim: int
    parts: int
    strided: bool = False
    """Made after the cuts that follow it, as FSDP cuts what tensor parallelism already has."""


@dataclass(frozen=True)
class Layout:
    """A global shape and its cuts, in mesh order. Shards are numbered in row-major mesh order."""

    shape: tuple[int, ...]
    splits: tuple[Split, ...] = ()

    @property
    def boxes(self) -> tuple[Box, ...]:
        """Every shard. Pieces have `torch.chunk`'s size, so the last may be short or empty."""
        return _boxes(self)

    def matches_flat_chunks(self, per_slot: int = 1) -> bool:
        """Whether the shards are the pieces of the flattened tensor, `per_slot` elements a slot."""
        row = prod(self.shape[1:])
        pieces = self.for_vector(ceil_div(prod(self.shape), per_slot)).boxes
        return all(split.dim == 0 for split in self.splits) and all(
            range(box[0].start * row, box[0].stop * row)
            == range(piece.start * per_slot, piece.stop * per_slot)
            for box, (piece,) in zip(self.boxes, pieces, strict=True)
        )

    def for_vector(self, length: int) -> "Layout":
        """The layout of a vector that is spread over the same ranks."""
        return Layout((length,), tuple(Split(0, split.parts) for split in self.splits))


def box_numel(box: Box) -> int:
    return prod(map(len, box))


def overlap(first: Box, second: Box) -> Box:
    spans = zip(first, second, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in spans)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@cache
def _boxes(layout: Layout) -> tuple[Box, ...]:
    splits = layout.splits
    order = sorted(
        range(len(splits)), key=lambda i: (True, -i) if splits[i].strided else (False, i)
    )
    boxes = []
    for coordinate in product(*(range(split.parts) for split in splits)):
        box = [range(size) for size in layout.shape]
        for i in order:
            dim, parts, _ = splits[i]
            size = ceil_div(len(box[dim]), parts)
            box[dim] = box[dim][coordinate[i] * size : (coordinate[i] + 1) * size]
        boxes.append(tuple(box))
    return tuple(boxes)
