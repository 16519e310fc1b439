"""Quantized state and its stored form, against NumPy, with no process group."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_optim_patch import OptimizerStateError
from torch_optim_patch._adapters.flashoptim import block_format
from torch_optim_patch._sharding.layout import Layout, Split
from torch_optim_patch._state import quantization, scales_format
from torch_optim_patch._state.quantization import BlockFormat, SavedScales, pack, unpack

from .layouts import index, layouts, shapes

FORMAT = block_format(SimpleNamespace(signed=True, softsign=False, sqrt=False))


def reblock(codes, box, old, scales, fmt):
    return quantization.reblock(codes, box, SavedScales(old.boxes, scales), fmt, torch.float16)


def quantize(values, layout):
    """Return the full tensor's codes, each shard's scales, and the values that they represent."""
    codes, decoded, scales = np.zeros(values.shape, np.int8), np.zeros_like(values), []
    for box in layout.boxes:
        shard = values[index(box)]
        blocks = [shard.ravel()[start : start + 32] for start in range(0, shard.size, 32)]
        scales.append(np.array([abs(block).max() for block in blocks], np.float16))
        spread = scales[-1].repeat(32)[: shard.size].reshape(shard.shape).astype(float)
        codes[index(box)] = np.round((shard / spread).clip(-1, 1) * 127)
        decoded[index(box)] = codes[index(box)] / 127 * spread
    return torch.tensor(codes), list(map(torch.tensor, scales)), decoded


@given(shapes.flatmap(lambda shape: st.tuples(layouts(shape), layouts(shape))))
def test_reblocking_costs_at_most_one_more_rounding(pair):
    old, new = pair
    rng = np.random.default_rng(0)
    values = rng.normal(size=old.shape) * 10.0 ** rng.integers(-1, 3, old.shape)
    codes, scales, decoded = quantize(values, old)
    for box in new.boxes:
        new_codes, new_scales = reblock(codes[index(box)], box, old, scales, FORMAT)
        assert len(new_scales) == -(-new_codes.numel() // 32)
        spread = new_scales.double().repeat_interleave(32)[: new_codes.numel()].numpy()
        error = abs(new_codes.numpy().ravel() / 127 * spread - decoded[index(box)].ravel())
        assert (error <= spread * 0.501 / 127).all()


def test_blocks_that_line_up_keep_their_bits():
    old, new = (Layout((7, 64), (Split(0, parts),)) for parts in (2, 3))
    codes, scales, _ = quantize(np.random.default_rng(0).normal(size=(7, 64)), old)
    shards = [reblock(codes[index(box)], box, old, scales, FORMAT) for box in new.boxes]
    assert torch.equal(torch.cat([shard[0] for shard in shards]), codes)
    assert torch.equal(torch.cat([shard[1] for shard in shards]), torch.cat(scales))


def test_an_outlier_that_leaves_a_block_does_not_coarsen_it():
    values = np.ones(64)
    values[0] = 100
    old = Layout((64,))
    codes, scales, _ = quantize(values, old)
    assert reblock(codes[16:48], (range(16, 48),), old, scales, FORMAT)[1].tolist() == [1]


@given(shapes.flatmap(layouts))
def test_every_shard_has_slots_of_its_own(layout):
    length, slots, _ = scales_format._plan_slots(layout, 32)
    assert length == scales_format._plan_slots(Layout(layout.shape), 32)[0]
    owners, covered = np.zeros(length), np.zeros(layout.shape)
    for box, slot in zip(layout.boxes, slots, strict=True):
        covered[index(box)] += 1
        owners[slot] += 1
        assert len(owners[slot]) == -(-covered[index(box)].size // 32)
    assert owners.max() == 1
    assert (covered == 1).all()
    assert (
        scales_format.load_layout(scales_format.store_layout(layout, "cpu"), layout.shape) == layout
    )


@pytest.mark.parametrize(("elements", "length"), [(101, 105), (65_536, 6_144), (2**20, 40_960)])
def test_the_stored_length_of_format_version_1(elements, length):
    assert scales_format._plan_slots(Layout((elements,)), 32)[0] == length


def test_limits_and_later_versions_are_refused():
    with pytest.raises(OptimizerStateError, match="more than 4096 shards"):
        scales_format._plan_slots(Layout((8192,), (Split(0, 8192),)), 32)
    with pytest.raises(OptimizerStateError, match="at most 5"):
        scales_format.store_layout(Layout((4,), (Split(0, 1),) * 6), "cpu")
    with pytest.raises(OptimizerStateError, match="version 2"):
        scales_format.load_layout(torch.tensor([2, 0, 2, 0]), (4,))
    with pytest.raises(OptimizerStateError, match="does not fit"):
        scales_format.load_layout(torch.tensor([1, 3, 2, 0]), (4,))


@given(st.lists(st.floats(-1, 1, width=32), min_size=1, max_size=50))
def test_a_table_gives_the_nearest_code_and_packing_loses_none(values):
    table = np.sort(np.random.default_rng(0).uniform(-1, 1, 16)).astype("f4")
    codes = BlockFormat.from_table("test", 8, torch.tensor(table)).encode(torch.tensor(values))
    distances = abs(np.array(values)[:, None] - table)
    assert (distances[range(len(values)), codes.numpy()] <= distances.min(axis=1) + 1e-6).all()
    assert torch.equal(unpack(pack(codes), codes.shape), codes)
