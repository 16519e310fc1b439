"""Random object graphs over random views, through every transport."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensor_registry import RegistryError, diff

from .places import WRAPS
from .transports import TRANSPORTS

CELLS = 120
layouts = st.tuples(st.integers(0, 90), st.integers(0, 9), st.integers(0, 4))
views = st.tuples(st.tuples(st.integers(0, 3), st.integers(1, 3)), layouts, st.none() | layouts)
graphs = st.recursive(
    views,
    lambda inner: st.tuples(st.sampled_from(WRAPS), st.lists(inner, max_size=3)),
    max_leaves=5,
)


def build(graph, arena, planted, is_target):
    if callable(graph[0]):
        return graph[0]([build(child, arena, planted, is_target) for child in graph[1]])
    shape, layout, other = graph
    offset, *strides = other if is_target and other else layout
    planted.append(arena.as_strided(shape, strides, offset))
    return planted[-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSPORTS)
@settings(max_examples=120)
@given(graphs, st.sampled_from([torch.uint8, torch.bfloat16, torch.float64]))
def test_a_graph_is_copied_exactly_or_refused_untouched(name, graph, dtype):
    """Each cell starts with its own number, so the views tell which cell must get which value."""
    arenas = torch.arange(CELLS, 2 * CELLS).to(dtype), torch.arange(CELLS).to(dtype)
    values, places = [], []
    source, target = build(graph, arenas[0], values, False), build(graph, arenas[1], places, True)
    demands = {
        (int(cell), value)
        for place, tensor in zip(places, values, strict=True)
        for cell, value in zip(place.flatten().tolist(), tensor.flatten().tolist(), strict=True)
    }
    expected = np.arange(CELLS)
    try:
        TRANSPORTS[name](source, target)
    except RegistryError as error:
        refusal = str(error)
    else:
        refusal = None
        assert len(dict(demands)) == len(demands)
        expected[list(dict(demands))] = list(dict(demands).values())
        assert not diff(source, target)
    assert arenas[1].tolist() == expected.tolist()
    if refusal:
        assert "was not changed" in refusal
        if len(dict(demands)) == len(demands):  # a remote source's values allow no dry run
            assert name != "copy"
            assert [(t.storage_offset(), t.stride()) for t in values] != [
                (t.storage_offset(), t.stride()) for t in places
            ]
