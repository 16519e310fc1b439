"""Block-quantized state, and its conversion from one set of block edges to another.

An optimizer flattens its own shard and gives each run of elements one scale. So the edges of the
blocks move when the shards do, and the codes then stand beside scales that are not theirs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_optim_patch._sharding.layout import Box, box_numel, ceil_div, overlap


@dataclass(frozen=True)
class BlockFormat:
    """A value is `decode(code) * scale`. A block's scale is its largest magnitude over `peak`."""

    name: str
    """Ends the key of the stored codes, so that no other format reads them."""
    block_size: int
    decode: Callable[[Tensor], Tensor]
    """From codes to float32 in [-peak, peak]."""
    encode: Callable[[Tensor], Tensor]
    """From float32 in [-peak, peak] to the nearest codes."""
    peak: float = 1.0
    root: bool = False
    """Whether it is the square root of the optimizer's value that is quantized."""
    bits: Literal[4, 8] = 8
    """4-bit codes are packed in pairs, with the first in the high half of a byte."""

    @classmethod
    def from_table(cls, name: str, block_size: int, table: Tensor) -> "BlockFormat":
        """The format whose uint8 codes index 16 or 256 ascending values."""

        def decode(codes: Tensor) -> Tensor:
            return table.to(codes.device)[codes.int()]

        def encode(unit: Tensor) -> Tensor:
            edges = ((table[1:] + table[:-1]) / 2).to(unit.device)
            return torch.bucketize(unit, edges, out_int32=True, right=True).to(torch.uint8)

        return cls(name, block_size, decode, encode, bits=4 if len(table) == 16 else 8)

    def count(self, elements: int) -> int:
        return ceil_div(elements, self.block_size)


@dataclass(frozen=True)
class Quantized:
    """One quantized tensor of an optimizer's state: its codes, and a scale for each block."""

    codes: Tensor
    scales: Any
    format: BlockFormat


@dataclass(frozen=True)
class SavedScales:
    """The scales of saved shards, and where those shards lay."""

    boxes: Sequence[Box]
    scales: Sequence[Tensor]


def quantize(
    values: Tensor, block_format: BlockFormat, scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Give a code for each value, and the scales."""
    blocks = _in_blocks(
        values.float().sqrt() if block_format.root else values.float(), block_format
    )
    scales = (blocks.abs().amax(dim=1, keepdim=True) / block_format.peak).to(scale_dtype)
    return _out_of_blocks(_encode(blocks, scales, block_format), values), scales.view(-1)


def dequantize(codes: Tensor, box: Box, saved: SavedScales, block_format: BlockFormat) -> Tensor:
    """The values of the shard `box`, from its codes."""
    values = block_format.decode(codes) * _scale_of_each_element(codes, box, saved, block_format)
    return values.square() if block_format.root else values


def reblock(
    codes: Tensor, box: Box, saved: SavedScales, block_format: BlockFormat, scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Give codes and scales for the shard `box`, from codes that were quantized in other shards.

    A block whose elements all had one scale keeps its bits. Any other is quantized once more.
    """
    old = _in_blocks(_scale_of_each_element(codes, box, saved, block_format), block_format)
    kept = (old == old[:, :1]).all(dim=1, keepdim=True)
    if kept.all():
        return codes, old[:, 0].to(scale_dtype, copy=True)
    values = _in_blocks(block_format.decode(codes), block_format).mul_(old)
    largest = values.abs().amax(dim=1, keepdim=True) / block_format.peak
    scales = torch.where(kept, old[:, :1], largest).to(scale_dtype)
    fresh = _encode(values, scales, block_format)
    merged = torch.where(kept, _in_blocks(codes, block_format).to(fresh.dtype), fresh)
    return _out_of_blocks(merged, codes), scales.view(-1)


def pack(codes: Tensor) -> Tensor:
    """From 4-bit codes to a vector of half as many bytes."""
    pairs = pad(codes.reshape(-1), (0, codes.numel() % 2)).view(-1, 2)
    return pairs[:, 0] << 4 | pairs[:, 1]


def unpack(packed: Tensor, shape: Sequence[int]) -> Tensor:
    codes = torch.stack([packed >> 4, packed & 15], dim=-1).view(-1)
    return codes[: torch.Size(shape).numel()].view(tuple(shape))


def _encode(blocks: Tensor, scales: Tensor, block_format: BlockFormat) -> Tensor:
    return block_format.encode(
        (blocks / scales).nan_to_num_(0.0).clamp_(-block_format.peak, block_format.peak)
    )


def _in_blocks(tensor: Tensor, block_format: BlockFormat) -> Tensor:
    # Repeating the last element changes neither a block's extremes nor its uniformity.
    row = tensor.reshape(-1)
    if missing := -len(row) % block_format.block_size:
        row = torch.cat([row, row[-1:].expand(missing)])
    return row.view(-1, block_format.block_size)


def _out_of_blocks(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.view(-1)[: like.numel()].view(like.shape)


def _scale_of_each_element(
    codes: Tensor, box: Box, saved: SavedScales, block_format: BlockFormat
) -> Tensor:
    result = codes.new_empty([len(span) for span in box], dtype=torch.float32)
    for old_box, scales in zip(saved.boxes, saved.scales, strict=True):
        if box_numel(shared := overlap(box, old_box)):
            spread = scales.to(codes.device).repeat_interleave(block_format.block_size)[
                : box_numel(old_box)
            ]
            spread = spread.view([len(span) for span in old_box])
            result[_within(box, shared)] = spread[_within(old_box, shared)]
    return result.view(codes.shape)


def _within(outer: Box, inner: Box) -> tuple[slice, ...]:
    return tuple(
        slice(part.start - full.start, part.stop - full.start)
        for full, part in zip(outer, inner, strict=True)
    )
