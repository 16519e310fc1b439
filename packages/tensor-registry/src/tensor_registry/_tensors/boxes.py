"""Rectangular regions of a full tensor, which say what a shard or a piece of one holds."""

import math
from collections.abc import Iterator, Sequence

import torch

Box = tuple[tuple[int, int], ...]
"""The start and the stop in each dimension."""

PIECE_BYTES = 16 << 20
"""The size to which boxes are split, which bounds the temporary copies of them."""


def whole(shape: Sequence[int]) -> Box:
    return tuple([(0, size) for size in shape])


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple([stop - start for start, stop in box])


def numel(box: Box) -> int:
    return math.prod(shape_of(box))


def describe(box: Box) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"


def intersect(a: Box, b: Box) -> Box | None:
    common = tuple([(max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b, strict=True)])
    return common if all(start < stop for start, stop in common) else None


def contains(outer: Box, inner: Box) -> bool:
    return outer == inner or (len(outer) == len(inner) and intersect(outer, inner) == inner)


def subtract(box: Box, inner: Box) -> Iterator[Box]:
    """Yield disjoint boxes that cover what is left of `box` without a box inside it."""
    for dim, ((start, stop), (inner_start, inner_stop)) in enumerate(zip(box, inner, strict=True)):
        for side in (start, inner_start), (inner_stop, stop):
            if side[0] < side[1]:
                yield (*inner[:dim], side, *box[dim + 1 :])


def cover(box: Box, available: Sequence[Box]) -> tuple[list[tuple[int, Box]], list[Box]]:
    """Return disjoint parts of a box with the index of a box that has each, and what none has."""
    parts, missing = [], [box]
    for index, candidate in enumerate(available):
        remaining = []
        for rest in missing:
            if (common := intersect(rest, candidate)) is None:
                remaining.append(rest)
            else:
                parts.append((index, common))
                remaining += subtract(rest, common)
        missing = remaining
    return parts, missing


def split(box: Box, limit: int) -> Iterator[Box]:
    """Yield boxes of at most `limit` elements, in row-major order. An empty box yields none."""
    if (count := numel(box)) <= max(limit, 1):
        if count:
            yield box
        return
    (start, stop), *others = box
    if rows := limit // (count // (stop - start)):
        for row in range(start, stop, rows):
            yield ((row, min(row + rows, stop)), *others)
    else:
        for row in range(start, stop):
            for rest in split(tuple(others), limit):
                yield ((row, row + 1), *rest)


def select(tensor: torch.Tensor, held: Box, wanted: Box) -> torch.Tensor:
    """Return the view of the box `wanted` in a tensor that holds the box `held`."""
    if held == wanted:
        return tensor
    steps = zip(held, wanted, strict=True)
    return tensor[tuple(slice(start - base, stop - base) for (base, _), (start, stop) in steps)]
