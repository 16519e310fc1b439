"""The steps of `reshard` move the data correctly when NumPy collectives run them."""

from itertools import product
from math import ceil

import numpy as np
import pytest

from paddle_spmd import Mesh, Sharding
from paddle_spmd._simulator import assemble, distribute
from paddle_spmd.rules import Draw, Reduction, reshard
from tests.marks import cases

COMBINE = {"SUM": np.sum, "MAX": np.max, "AVG": np.mean}


def dimension_of(axis, sharding):
    return next((dim for dim, axes in enumerate(sharding.dims) if axis in axes), None)


def run_step(step, shards):
    """Runs a step on the shards of the devices along its mesh axis, and returns the new shards."""
    count = len(shards)
    old_dim, new_dim = dimension_of(step.axis, step.before), dimension_of(step.axis, step.after)
    if step.kind == "make_partial":
        return make_partial(shards, old_dim, dict(step.after.partial)[step.axis])
    if step.kind in ("all_reduce", "reduce_scatter"):
        combine = COMBINE[dict(step.before.partial)[step.axis]]
        shards = [combine(shards, axis=0)] * count
    if step.kind in ("all_gather", "all_to_all"):
        shards = [np.concatenate(shards, old_dim)] * count
    if step.kind in ("all_reduce", "all_gather"):
        return shards
    boundaries = ceil(shards[0].shape[new_dim] / count) * np.arange(1, count)
    return [np.split(full, boundaries, new_dim)[index] for index, full in enumerate(shards)]


def make_partial(shards, sharded_dim, reduction):
    zeros = [np.zeros_like(shard) for shard in shards]
    if sharded_dim is not None:  # Each device pads its own shard with zeros.
        return [
            np.concatenate([*zeros[:index], shard, *zeros[index + 1 :]], sharded_dim)
            for index, shard in enumerate(shards)
        ]
    if reduction == "SUM":  # Only the first device keeps its replica.
        return [shards[0], *zeros[1:]]
    return shards


@pytest.mark.parametrize("seed", range(60))
def test_the_steps_move_the_data_and_count_its_bytes(seed):
    draw = Draw(seed)
    mesh, array = draw.mesh(), draw.floats(draw.shape())
    kinds = [Reduction.SUM, Reduction.SUM, Reduction.MAX, Reduction.AVG]
    source, target = draw.sharding(array, mesh, kinds), draw.sharding(array, mesh, kinds)
    shards = dict(distribute(array, source, mesh, draw.rng))
    for step in reshard(array.shape, mesh, source, target, itemsize=8):
        assert step.bytes == max(shard.nbytes for shard in shards.values())
        axis_index, groups = list(mesh).index(step.axis), {}
        for device in shards:
            groups.setdefault(device[:axis_index] + device[axis_index + 1 :], []).append(device)
        for devices in groups.values():
            moved = run_step(step, [shards[device].copy() for device in devices])
            shards.update(zip(devices, moved, strict=True))
    for replica in assemble(shards, target, array.shape, mesh):
        np.testing.assert_allclose(replica, array)


SUMMED = Sharding.of([None, None], {"a": "SUM"})


@cases(
    ("source", "target", "steps"),
    {
        "unchanged": (("a", None), ("a", None), []),
        "slice": ((None, None), ("a", None), [("slice", 256, 0)]),
        "all_gather": (("a", None), (None, None), [("all_gather", 64, 192)]),
        "all_to_all": (("a", None), (None, "a"), [("all_to_all", 64, 48)]),
        "all_reduce": (SUMMED, (None, None), [("all_reduce", 256, 384)]),
        "reduce_scatter": (SUMMED, ("a", None), [("reduce_scatter", 256, 192)]),
        "make_partial": (("a", None), SUMMED, [("make_partial", 64, 0)]),
    },
)
def test_one_axis_takes_the_textbook_collective(source, target, steps):
    planned = reshard((8, 8), Mesh(a=4), source, target)
    assert [(step.kind, step.bytes, step.sent) for step in planned] == steps


def test_slicing_comes_before_communication():
    steps = reshard((8, 8), Mesh(a=4, b=2), SUMMED, (None, "b"))
    assert [(step.kind, step.bytes) for step in steps] == [("slice", 256), ("all_reduce", 128)]


def test_no_detour_is_cheaper():
    specs = [None, None], ["a", None], [None, "a"], ["b", "a"], ["a", "b"], [("a", "b"), None]
    reduced = [Sharding.of(spec) for spec in specs]
    shardings = [*reduced, SUMMED, Sharding.of(["b", None], {"a": "SUM"})]
    sent = {
        pair: sum(step.sent for step in reshard((7, 12), Mesh(a=2, b=3), *pair))
        for pair in product(shardings, repeat=2)
    }
    for source, stop, target in product(shardings, reduced, shardings):
        assert sent[source, target] <= sent[source, stop] + sent[stop, target] + 1e-6


@cases(
    ("shape", "source", "message"),
    {
        "unknown_size": ((8, -1), ("a", None), "needs every size"),
        "unknown_axis": ((8, 8), ("c", None), "source: .* has no axis 'c'"),
        "too_few_dimensions": ((8, 8), ("a",), "source: shape .* has 2 dimensions"),
        "mixed_reductions": (
            (8, 8),
            Sharding.of([None, None], {"a": "SUM", "b": "MAX"}),
            "order of its reductions",
        ),
    },
)
def test_what_cannot_be_planned_is_explained(shape, source, message):
    with pytest.raises(ValueError, match=f"reshard: .*{message}"):
        reshard(shape, Mesh(a=2, b=2), source, (None, None))
