"""Block-quantized state, and its conversion from one set of block edges to another.

An optimizer flattens its own shard and gives each run of elements one scale. So the edges of the
blocks move when the shards do, and the codes then stand beside scales that are not theirs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from torch_optim_patch._layout import Box, Layout, ceil_div, volume


@dataclass(frozen=True)
class BlockFormat:
    """A value is `decode(code) * scale`, and a block's scale is its largest magnitude."""

    block_size: int
    decode: Callable[[torch.Tensor], torch.Tensor]
    """From codes to float32 in [-1, 1]."""
    encode: Callable[[torch.Tensor], torch.Tensor]
    """From float32 in [-1, 1] to the nearest codes."""

    def count(self, elements: int) -> int:
        return ceil_div(elements, self.block_size)


def reblock(
    codes: torch.Tensor,
    box: Box,
    saved: Layout,
    saved_scales: Sequence[torch.Tensor],
    block_format: BlockFormat,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Give codes and scales for the shard `box`, from codes that were quantized under `saved`.

    `saved_scales` has the scales of each saved shard. A block whose elements all had one scale
    keeps its bits. Any other is quantized once more.
    """
    size, count = block_format.block_size, codes.numel()
    if count == 0:
        return codes, saved_scales[0].new_empty(0)

    def in_blocks(tensor: torch.Tensor) -> torch.Tensor:
        # Repeating the last element changes neither a block's extremes nor its uniformity.
        row = tensor.float().reshape(1, -1)
        return pad(row, (0, -count % size), mode="replicate").view(-1, size)

    old = in_blocks(_scale_of_each_element(box, saved, saved_scales, size))
    values = in_blocks(block_format.decode(codes)) * old
    kept = (old == old[:, :1]).all(dim=1, keepdim=True)
    scales = torch.where(kept, old[:, :1], values.abs().amax(dim=1, keepdim=True))
    scales = scales.to(saved_scales[0].dtype)
    fresh = block_format.encode((values / scales).nan_to_num(0.0).clamp(-1, 1))
    merged = torch.where(kept, in_blocks(codes).to(fresh.dtype), fresh)
    return merged.view(-1)[:count].view(codes.shape), scales.view(-1)


def _scale_of_each_element(
    box: Box, saved: Layout, saved_scales: Sequence[torch.Tensor], block_size: int
) -> torch.Tensor:
    result = saved_scales[0].new_empty([len(span) for span in box])
    for old_box, scales in zip(saved.boxes, saved_scales, strict=True):
        shared = tuple(
            range(max(new.start, old.start), min(new.stop, old.stop))
            for new, old in zip(box, old_box, strict=True)
        )
        if volume(shared):
            spread = scales.repeat_interleave(block_size)[: volume(old_box)]
            spread = spread.view([len(span) for span in old_box])
            result[_within(box, shared)] = spread[_within(old_box, shared)]
    return result


def _within(outer: Box, inner: Box) -> tuple[slice, ...]:
    return tuple(
        slice(part.start - whole.start, part.stop - whole.start)
        for whole, part in zip(outer, inner, strict=True)
    )
