"""The arithmetic of layouts, with no process group."""

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from torch_optim_patch._sharding.layout import Layout, Split

from .layouts import index, layouts, shapes


def test_fsdp_shards_what_tensor_parallelism_has_already_sharded():
    layout = Layout((8,), (Split(0, 2, strided=True), Split(0, 2)))
    assert [rows.start for (rows,) in layout.boxes] == [0, 4, 2, 6]


def test_even_rows_match_the_flat_chunks_and_columns_do_not():
    assert Layout((4, 6), (Split(0, 2),)).matches_flat_chunks(per_slot=2)
    assert not Layout((4, 6), (Split(1, 2),)).matches_flat_chunks(per_slot=2)


@given(shapes.flatmap(layouts), st.integers(1, 3))
@example(Layout((4, 6), (Split(0, 2),)), 2)
def test_a_layout_that_matches_the_flat_chunks_has_their_elements(layout, per_slot):
    positions = np.arange(np.prod(layout.shape)).reshape(layout.shape)
    sampled = positions.ravel()[::per_slot]
    if layout.matches_flat_chunks(per_slot):
        for box, chunk in zip(layout.boxes, layout.for_vector(len(sampled)).boxes, strict=True):
            in_shard = positions[index(box)].ravel()[::per_slot]
            assert in_shard.tolist() == sampled[index(chunk)].tolist()
