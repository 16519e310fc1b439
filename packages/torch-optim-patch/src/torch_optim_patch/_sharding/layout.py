"""The arithmetic of sharding a tensor. Any rank can compute every rank's shard from it."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from math import prod
from typing import NamedTuple

Box = tuple[range, ...]
"""The indices that a shard holds in each dimension."""


class Split(NamedTuple):
    """How one dimension of the device mesh shards a tensor."""

    dim: int
    parts: int
    strided: bool = False
    """Whether it applies after the splits that follow it, like torch's `_StridedShard`.

    FSDP does that to a dimension that tensor parallelism has already sharded.
    """


@dataclass(frozen=True)
class Layout:
    """A global shape and its splits, in mesh order. Shards are numbered row-major over them."""

    shape: tuple[int, ...]
    splits: tuple[Split, ...] = ()

    @property
    def boxes(self) -> tuple[Box, ...]:
        """Every shard's box. Sizes follow `torch.chunk`, so the last may be short or empty."""
        return _boxes(self)

    def matches_flat_chunks(self, per_slot: int = 1) -> bool:
        """Return whether the shards equal the chunks of the flattened tensor.

        The chunks are those of a vector that has one slot for every `per_slot` elements.
        """
        row = prod(self.shape[1:])
        pieces = self.for_vector(ceil_div(prod(self.shape), per_slot)).boxes
        return all(split.dim == 0 for split in self.splits) and all(
            range(box[0].start * row, box[0].stop * row)
            == range(piece.start * per_slot, piece.stop * per_slot)
            for box, (piece,) in zip(self.boxes, pieces, strict=True)
        )

    def for_vector(self, length: int) -> "Layout":
        """Return the layout of a vector that is sharded over the same ranks."""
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
    # Ordinary splits apply in mesh order, and then the strided ones in reverse.
    order = [i for i, split in enumerate(splits) if not split.strided]
    order += reversed([i for i, split in enumerate(splits) if split.strided])
    boxes = []
    for coordinate in product(*(range(split.parts) for split in splits)):
        box = [range(size) for size in layout.shape]
        for i in order:
            dim, parts, _ = splits[i]
            size = ceil_div(len(box[dim]), parts)
            box[dim] = box[dim][coordinate[i] * size : (coordinate[i] + 1) * size]
        boxes.append(tuple(box))
    return tuple(boxes)
