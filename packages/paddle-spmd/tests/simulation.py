"""Judges a rule's answer with NumPy: shard as it asks, run each shard, reassemble as it claims."""

from itertools import product

import numpy as np

MESH = (2, 3)
DEVICES = list(product(*map(range, MESH)))
COMBINE = {"SUM": np.sum, "AVG": np.mean, "MAX": np.max, "MIN": np.min}


def box(shape, attr, device):
    spans = [range(size) for size in shape]
    for dim, axes in enumerate(attr.multi_dims_mapping):
        for axis in axes:
            size = -(-len(spans[dim]) // MESH[axis])
            spans[dim] = spans[dim][device[axis] * size :][:size]
    return (*(slice(span.start, span.stop) for span in spans), ...)


def shard(array, attr, device):
    for axis, kind in attr.partial_status.items():
        assert kind == "SUM"
        noise = np.random.default_rng(axis).normal(size=array.shape)
        array = array + noise * (1 - MESH[axis]) if device[axis] == 0 else noise
    return np.asarray(array)[box(np.shape(array), attr, device)]


def assert_holds(pieces, attr, expected):
    """`pieces` has each device's output."""
    for device in DEVICES:
        piece = pieces[device]
        if attr.partial_status:
            (kind,) = set(attr.partial_status.values())
            fixed = [axis for axis in range(len(MESH)) if axis not in attr.partial_status]
            peers = [d for d in DEVICES if all(d[axis] == device[axis] for axis in fixed)]
            piece = COMBINE[kind]([pieces[peer] for peer in peers], axis=0)
        wanted = expected[box(expected.shape, attr, device)]
        assert np.shape(piece) == wanted.shape
        np.testing.assert_allclose(piece, wanted, atol=1e-9)
