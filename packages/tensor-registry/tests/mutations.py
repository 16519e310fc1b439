"""Strategies that spoil valid input, for fuzzing parsers."""

import copy

from hypothesis import strategies as st

_leaves = st.sampled_from([None, True, -1, 0, 1, 2**62, 2**70, 0.5, "", "nn", "float x", "\0"])
_values = st.recursive(
    _leaves | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


@st.composite
def spoiled_json(draw, document):
    """One value, at any depth, is replaced or removed."""
    document = copy.deepcopy(document)
    holder, key = draw(st.sampled_from(list(_slots(document))))
    if draw(st.booleans()):
        holder[key] = draw(_values)
    else:
        del holder[key]
    return document


def _slots(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _slots(value)


@st.composite
def spoiled_bytes(draw, data):
    start = draw(st.integers(0, len(data) - 1))
    stop = draw(st.sampled_from([start, start + 1, start + 8, len(data)]))
    return data[:start] + draw(st.binary(max_size=8)) + data[stop:]
