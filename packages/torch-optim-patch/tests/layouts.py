"""Hypothesis strategies for shapes and their layouts."""

from hypothesis import strategies as st

from torch_optim_patch._sharding.layout import Layout, Split

shapes = st.lists(st.integers(1, 40), min_size=1, max_size=3).map(tuple)


def layouts(shape):
    split = st.builds(Split, st.integers(0, len(shape) - 1), st.integers(1, 5), st.booleans())
    return st.lists(split, max_size=2).map(lambda splits: Layout(shape, tuple(splits)))


def index(box):
    return tuple(slice(span.start, span.stop) for span in box)
