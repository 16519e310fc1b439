"""The stored form of block scales, which has the same shape at every world size.

`torch.distributed.checkpoint` loads only into a tensor of the saved shape, but the number of
scales depends on the shards. So the scales are stored in a vector whose length depends on the
parameter alone, beside a record of the layout that they were computed for.
`docs/torch-optim-patch.md` specifies both. Saved checkpoints depend on every constant here.
"""

from functools import cache
from itertools import accumulate
from math import prod

import torch

from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._sharding.layout import Layout, Split, box_numel, ceil_div
from torch_optim_patch._sharding.shard import Shard, full_tensor, local_tensor
from torch_optim_patch._state.quantization import SavedScales

SCALES, LAYOUT = "::sharded::scales", "sharded::layout"
"""The suffix of the key of a moment's scales, and the key of a parameter's layout.

No library uses these keys, so an unpatched optimizer raises on them instead of misreading them.
"""

VERSION = 1
MAX_SPLITS = 5
MAX_SHARDS = 4096


def store_layout(layout: Layout, device: torch.device) -> torch.Tensor:
    """Encode a layout as the format's version, followed by three numbers for each split.

    The record is a tensor because flattened state dicts accept only numbers.
    """
    if len(layout.splits) > MAX_SPLITS:
        raise OptimizerStateError(
            f"a parameter is sharded over {len(layout.splits)} mesh dimensions, and at most "
            f"{MAX_SPLITS} can be saved. Flatten some of the mesh's dimensions."
        )
    splits = layout.splits + (Split(0, 0),) * (MAX_SPLITS - len(layout.splits))
    return torch.tensor([VERSION, *(number for split in splits for number in split)], device=device)


def load_layout(record: torch.Tensor, shape: tuple[int, ...]) -> Layout:
    """Decode a record of `store_layout`, for a parameter of this shape."""
    version, *numbers = record.tolist()
    if version != VERSION:
        raise OptimizerStateError(
            f"its scales have format version {version}, and this release reads {VERSION}. "
            "Upgrade torch-optim-patch."
        )
    rows = zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True)
    splits = tuple(Split(dim, parts, bool(strided)) for dim, parts, strided in rows if parts)
    if not all(0 <= split.dim < len(shape) and split.parts > 0 for split in splits):
        raise OptimizerStateError(f"its saved layout {splits} does not fit its shape {shape}.")
    return Layout(shape, splits)


def store_scales(scales: torch.Tensor, shard: Shard, block_size: int) -> torch.Tensor:
    """Put this shard's scales in the stored vector. A collective if they must be packed."""
    length, slots, packed = _plan_slots(shard.layout, block_size)
    own_range = shard.vector_range(length)
    if packed:
        term = scales.new_zeros(length, dtype=torch.float32)
        term[slots[shard.index]] = scales
        piece = shard.sum_over_shards(term)[own_range.start : own_range.stop].to(scales.dtype)
    else:
        piece = scales.new_zeros(len(own_range))
        piece[: len(scales)] = scales
    return shard.distribute_vector(piece, length)


def stored_length(layout: Layout, block_size: int) -> int:
    return _plan_slots(layout, block_size)[0]


def load_scales(stored: torch.Tensor, saved: Layout, shard: Shard, block_size: int) -> SavedScales:
    """Read the scales that this shard needs. A collective unless they are all local."""
    length, slots, packed = _plan_slots(saved, block_size)
    if stored.shape != (length,):
        raise OptimizerStateError(f"it has {stored.numel()} stored scales, and needs {length}.")
    if hasattr(stored, "to_local") and saved == shard.layout and not packed:
        own_slots = slots[shard.index]
        return SavedScales([shard.box], [local_tensor(stored)[: own_slots.stop - own_slots.start]])
    stored = full_tensor(stored)
    return SavedScales(saved.boxes, [stored[slot] for slot in slots])


@cache
def _plan_slots(layout: Layout, block_size: int) -> tuple[int, tuple[slice, ...], bool]:
    """Return the stored vector's length, each shard's slots, and whether those are packed."""
    elements = prod(layout.shape)
    blocks = ceil_div(elements, block_size)
    # Each shard can add one short block. The quarter lets most uneven shards use their own piece.
    length = blocks + max(blocks // 4, min(elements, MAX_SHARDS))
    counts = [ceil_div(box_numel(box), block_size) for box in layout.boxes]
    if sum(counts) > length:
        raise OptimizerStateError(
            f"a {layout.shape} parameter has more than {MAX_SHARDS} shards, too many to "
            "save its scales. Use HSDP."
        )
    pieces = [piece for (piece,) in layout.for_vector(length).boxes]
    packed = any(count > len(piece) for count, piece in zip(counts, pieces, strict=True))
    starts = list(accumulate(counts[:-1], initial=0)) if packed else [p.start for p in pieces]
    slots = tuple(slice(start, start + count) for start, count in zip(starts, counts, strict=True))
    return length, slots, packed
