"""Resharding plans, carried out on arrays by collectives that are written here."""

from itertools import product

import numpy as np
import pytest

from paddle_spmd import Mesh, Sharding
from paddle_spmd._simulator import assemble, distribute
from paddle_spmd.rules import Draw, Reduction, reshard

COMBINE = {"SUM": np.sum, "MAX": np.max, "AVG": np.mean}


def dimension_of(axis, sharding):
    return next((dim for dim, axes in enumerate(sharding.dims) if axis in axes), None)


def carry_out(step, group):
    """On the pieces of the devices along the step's axis."""
    old, new = dimension_of(step.axis, step.before), dimension_of(step.axis, step.after)
    if step.kind == "make_partial":
        if old is not None:  # each pads its own piece with zeros
            return [np.concatenate([p * (p is own) for p in group], old) for own in group]
        is_sum = dict(step.after.partial)[step.axis] == "SUM"
        return [piece * (index == 0 or not is_sum) for index, piece in enumerate(group)]
    if step.kind in ("all_reduce", "reduce_scatter"):
        group = [COMBINE[dict(step.before.partial)[step.axis]](group, axis=0)] * len(group)
    if step.kind in ("all_gather", "all_to_all"):
        group = [np.concatenate(group, old)] * len(group)
    if step.kind in ("all_reduce", "all_gather"):
        return group
    ends = -(-group[0].shape[new] // len(group)) * np.arange(1, len(group))
    return [np.split(piece, ends, new)[index] for index, piece in enumerate(group)]


@pytest.mark.parametrize("seed", range(60))
def test_the_steps_move_the_data_and_count_its_bytes(seed):
    draw = Draw(seed)
    mesh, array = draw.mesh(), draw.floats(draw.shape())
    kinds = [Reduction.SUM, Reduction.SUM, Reduction.MAX, Reduction.AVG]
    source, target = draw.sharding(array, mesh, kinds), draw.sharding(array, mesh, kinds)
    pieces = dict(distribute(array, source, mesh, draw.rng))
    for step in reshard(array.shape, mesh, source, target, itemsize=8):
        assert step.bytes == max(piece.nbytes for piece in pieces.values())
        along, groups = list(mesh).index(step.axis), {}
        for device in pieces:
            groups.setdefault(device[:along] + device[along + 1 :], []).append(device)
        for devices in groups.values():
            moved = carry_out(step, [pieces[device].copy() for device in devices])
            pieces.update(zip(devices, moved, strict=True))
    for replica in assemble(pieces, target, array.shape, mesh):
        np.testing.assert_allclose(replica, array)


SUMMED = Sharding.of([None, None], {"a": "SUM"})


@pytest.mark.parametrize(
    ("source", "target", "steps"),
    [
        (("a", None), ("a", None), []),
        ((None, None), ("a", None), [("slice", 256, 0)]),
        (("a", None), (None, None), [("all_gather", 64, 192)]),
        (("a", None), (None, "a"), [("all_to_all", 64, 48)]),
        (SUMMED, (None, None), [("all_reduce", 256, 384)]),
        (SUMMED, ("a", None), [("reduce_scatter", 256, 192)]),
        (("a", None), SUMMED, [("make_partial", 64, 0)]),
    ],
)
def test_one_axis_takes_the_textbook_collective(source, target, steps):
    planned = reshard((8, 8), Mesh(a=4), source, target)
    assert [(step.kind, step.bytes, step.sent) for step in planned] == steps


def test_it_slices_before_it_communicates():
    steps = reshard((8, 8), Mesh(a=4, b=2), SUMMED, (None, "b"))
    assert [(step.kind, step.bytes) for step in steps] == [("slice", 256), ("all_reduce", 128)]


def test_no_detour_is_cheaper():
    specs = [None, None], ["a", None], [None, "a"], ["b", "a"], ["a", "b"], [("a", "b"), None]
    shardings = [*map(Sharding.of, specs), SUMMED, Sharding.of(["b", None], {"a": "SUM"})]
    sent = {
        pair: sum(step.sent for step in reshard((7, 12), Mesh(a=2, b=3), *pair))
        for pair in product(shardings, repeat=2)
    }
    for source, stop, target in product(shardings[:6], repeat=3):
        assert sent[source, target] <= sent[source, stop] + sent[stop, target] + 1e-6
    for source, stop, target in product(shardings[6:], shardings[:6], shardings):
        assert sent[source, target] <= sent[source, stop] + sent[stop, target] + 1e-6


@pytest.mark.parametrize(
    ("shape", "source", "message"),
    [
        ((8, -1), ("a", None), "needs every size"),
        ((8, 8), ("c", None), "source: .* has no axis 'c'"),
        ((8, 8), ("a",), "source: shape .* has 2 dimensions"),
        ((8, 8), Sharding.of([None, None], {"a": "SUM", "b": "MAX"}), "order of its reductions"),
    ],
)
def test_what_cannot_be_planned_is_explained(shape, source, message):
    with pytest.raises(ValueError, match=f"reshard: .*{message}"):
        reshard(shape, Mesh(a=2, b=2), source, (None, None))
