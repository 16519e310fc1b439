"""Block-quantized state, and its conversion from one set of block boundaries to another.

An optimizer flattens its own shard and computes one scale for each block of elements. When the
shards change, the block boundaries move, and a code may land in a block with another scale.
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
    """Describes a block-wise quantization, so that the patch can reshard state that uses it.

    A value is `decode(code) * scale`. A block's scale is its largest magnitude divided by `peak`.

    Args:
        name: The suffix of the codes' key in a checkpoint, so that no other format reads them.
        block_size: The number of consecutive elements that share a scale.
        decode: Converts codes to float32 values in `[-peak, peak]`.
        encode: Converts float32 values in `[-peak, peak]` to the nearest codes.
        peak: The largest magnitude that `decode` returns.
        root: Whether the square root of the optimizer's value is quantized, instead of the value.
        bits: The width of a code.

    Example:
        ```python
        import torch
        from torch_optim_patch import BlockFormat

        int8 = BlockFormat(
            "int8",
            block_size=64,
            decode=lambda codes: codes / 127,
            encode=lambda values: (values * 127).round().to(torch.int8),
        )
        print(int8.encode(torch.tensor([-1.0, 0.25])).tolist())  # [-127, 32]
        ```
    """

    name: str
    """The suffix of the codes' key in a checkpoint."""
    block_size: int
    """The number of consecutive elements that share a scale."""
    decode: Callable[[Tensor], Tensor]
    """Converts codes to float32 values in `[-peak, peak]`."""
    encode: Callable[[Tensor], Tensor]
    """Converts float32 values in `[-peak, peak]` to the nearest codes."""
    peak: float = 1.0
    """The largest magnitude that `decode` returns."""
    root: bool = False
    """Whether the square root of the optimizer's value is quantized."""
    bits: Literal[4, 8] = 8
    """The width of a code. 4-bit codes are packed in pairs, the first in a byte's high half."""

    @classmethod
    def from_table(cls, name: str, block_size: int, table: Tensor) -> "BlockFormat":
        """Create a format whose uint8 codes are indices into a lookup table.

        Args:
            name: The suffix of the codes' key in a checkpoint.
            block_size: The number of consecutive elements that share a scale.
            table: 16 or 256 ascending values in `[-1, 1]`.

        Returns:
            A 4-bit format for a table of 16 values, and otherwise an 8-bit format.

        Example:
            ```python
            import torch
            from torch_optim_patch import BlockFormat

            linear4 = BlockFormat.from_table("linear4", 128, torch.linspace(-1, 1, 16))
            print(linear4.bits, linear4.encode(torch.tensor([-1.0, 1.0])).tolist())  # 4 [0, 15]
            ```
        """

        def decode(codes: Tensor) -> Tensor:
            return table.to(codes.device)[codes.int()]

        def encode(unit: Tensor) -> Tensor:
            edges = ((table[1:] + table[:-1]) / 2).to(unit.device)
            return torch.bucketize(unit, edges, out_int32=True, right=True).to(torch.uint8)

        return cls(name, block_size, decode, encode, bits=4 if len(table) == 16 else 8)

    def count(self, elements: int) -> int:
        """Count the blocks of a tensor, which is also the number of its scales.

        Args:
            elements: The number of elements in the tensor.

        Returns:
            The number of blocks, including a short last one.
        """
        return ceil_div(elements, self.block_size)


@dataclass(frozen=True)
class Quantized:
    """One quantized tensor of an optimizer's state.

    `Adapter.describe` returns these, and `Adapter.restore` receives them.

    Args:
        codes: One code for each element of this rank's shard, or one byte for two 4-bit codes.
        scales: A vector with one scale for each block of the flattened codes.
        format: How the codes and scales represent values.

    Example:
        ```python
        import torch
        from torch_optim_patch import BlockFormat, Quantized

        linear8 = BlockFormat.from_table("linear8", 2, torch.linspace(-1, 1, 256))
        codes = torch.tensor([0, 255, 255], dtype=torch.uint8)
        moment = Quantized(codes, scales=torch.tensor([0.5, 4.0]), format=linear8)
        values = linear8.decode(moment.codes) * moment.scales.repeat_interleave(2)[:3]
        print(values.tolist())  # [-0.5, 0.5, 4.0]
        ```
    """

    codes: Tensor
    """The codes of this rank's shard."""
    scales: Any
    """A vector with one scale for each block."""
    format: BlockFormat
    """How the codes and scales represent values."""


@dataclass(frozen=True)
class SavedScales:
    """The scales of some saved shards, and the box that each of those shards covered."""

    boxes: Sequence[Box]
    scales: Sequence[Tensor]


def quantize(
    values: Tensor, block_format: BlockFormat, scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return a code for each value, and a scale for each block."""
    blocks = _in_blocks(
        values.float().sqrt() if block_format.root else values.float(), block_format
    )
    scales = (blocks.abs().amax(dim=1, keepdim=True) / block_format.peak).to(scale_dtype)
    return _out_of_blocks(_encode(blocks, scales, block_format), values), scales.view(-1)


def dequantize(codes: Tensor, box: Box, saved: SavedScales, block_format: BlockFormat) -> Tensor:
    """Return the values of the shard `box`, given its codes."""
    values = block_format.decode(codes) * _scale_of_each_element(codes, box, saved, block_format)
    return values.square() if block_format.root else values


def reblock(
    codes: Tensor, box: Box, saved: SavedScales, block_format: BlockFormat, scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return codes and scales for the shard `box`, from codes that were quantized in other shards.

    A block whose elements all had the same scale is unchanged. Any other is quantized again.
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
    """Pack 4-bit codes into a vector of half as many bytes."""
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
