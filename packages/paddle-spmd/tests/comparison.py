"""Compares a sharded layer's outputs and gradients on real ranks with those of its serial run.

Nothing here uses `paddle_spmd`. The shards are reassembled in NumPy, because Paddle's own gathering
is among the things under test.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

import numpy as np
import paddle
import paddle.distributed as dist

from tests.ranks import RankError

_REDUCERS = {
    dist.ReduceType.kRedSum: np.sum,
    dist.ReduceType.kRedAvg: np.mean,
    dist.ReduceType.kRedMax: np.max,
    dist.ReduceType.kRedMin: np.min,
    dist.ReduceType.kRedProd: np.prod,
    dist.ReduceType.kRedAll: np.all,
    dist.ReduceType.kRedAny: np.any,
}


@dataclass(frozen=True)
class Outcome:
    kind: str
    """One of "right", "wrong" and "crash"."""
    message: str = ""


@dataclass(frozen=True)
class MeshAxis:
    """How a tensor is placed along one mesh axis. It is replicated if both options are None."""

    size: int
    sharded_dim: int | None = None
    reducer: Callable | None = None
    """The function that combines the terms of a partial tensor."""


@dataclass(frozen=True)
class LocalTensor:
    """What one rank holds of a tensor."""

    global_shape: tuple[int, ...]
    axes: list[MeshAxis]
    array: np.ndarray


@dataclass(frozen=True)
class Observation:
    """One rank's outputs, loss and gradients, by name."""

    serial: dict[str, np.ndarray]
    sharded: dict[str, LocalTensor]


def compare(pool, observer, *arguments):
    """Returns the `Outcome` of running `observer(*arguments)`, which calls `observe`, on a pool."""
    try:
        observations = pool.run(observer, *arguments)
    except RankError as error:
        return Outcome("crash", str(error))
    for name, expected in observations[0].serial.items():
        by_rank = [observation.sharded.get(name) for observation in observations]
        if difference := _describe_difference(by_rank, expected):
            return Outcome("wrong", f"{name}: {difference}")
    return Outcome("right")


def observe(make_layer, inputs, shard, *, training):
    """Runs a layer on this rank, first serially and then sharded, and returns an `Observation`.

    Args:
        make_layer: Returns a layer with the same weights each time.
        inputs: The layer's arguments, as arrays.
        shard: Takes a layer and its input tensors, shards the layer in place, and returns the
            tensors to call the layer with.
        training: Also compute a loss and its gradients.
    """
    serial = _run_layer(make_layer(), [paddle.to_tensor(array) for array in inputs], training)
    layer = make_layer()
    sharded_inputs = shard(layer, [paddle.to_tensor(array) for array in inputs])
    sharded = _run_layer(layer, sharded_inputs, training)
    return Observation(
        serial={name: tensor.numpy() for name, tensor in serial.items()},
        sharded={name: _read_local(tensor) for name, tensor in sharded.items()},
    )


def _run_layer(layer, inputs, training):
    outputs = paddle.utils.flatten(layer(*inputs))
    tensors = {f"output {index}": output for index, output in enumerate(outputs)}
    if training:
        first, *others = [output.mean() for output in outputs if output.is_floating_point()]
        tensors["loss"] = sum(others, first)
        tensors["loss"].backward()
        for name, parameter in layer.named_parameters():
            if parameter.grad is not None:
                tensors[f"gradient of {name}"] = parameter.grad
    return tensors


def _read_local(tensor):
    """Reads this rank's part of a tensor, with no communication."""
    shape = tuple(tensor.shape)
    if not tensor.is_dist():
        return LocalTensor(shape, [MeshAxis(dist.get_world_size())], tensor.numpy())
    sizes_and_placements = zip(tensor.process_mesh.shape, tensor.placements, strict=True)
    axes = [_mesh_axis(size, placement) for size, placement in sizes_and_placements]
    array = tensor._local_value().numpy()
    if not shape:
        array = array.reshape(())  # Reducing a partial mean leaves a scalar with local shape [1].
    return LocalTensor(shape, axes, array)


def _mesh_axis(size, placement):
    if placement.is_shard():
        # If several mesh axes shard one dimension, their placements have no `get_dim`.
        return MeshAxis(size, sharded_dim=int(re.search(r"dim=(\d+)", str(placement))[1]))
    if placement.is_partial():
        return MeshAxis(size, reducer=_REDUCERS[placement.reduce_type()])
    return MeshAxis(size)


def _describe_difference(by_rank, expected):
    """Says how the ranks' parts of a tensor differ from `expected`, or returns None."""
    if any(local is None for local in by_rank):
        return "missing"
    shape, axes = by_rank[0].global_shape, by_rank[0].axes
    if shape != expected.shape:
        return f"has shape {list(shape)}, not {list(expected.shape)}"
    partial_axes = [axis for axis in axes if axis.reducer]
    for position, terms in _group_partial_terms(by_rank, axes).items():
        wanted = _shard_at(expected, position, axes)
        for term in terms:
            if term.shape != wanted.shape:
                return f"a rank holds shape {list(term.shape)}, not {list(wanted.shape)}"
        actual = np.reshape(terms, [axis.size for axis in partial_axes] + list(wanted.shape))
        for axis in partial_axes:
            actual = axis.reducer(actual, axis=0)
        if not np.allclose(actual, wanted, rtol=1e-3, atol=1e-5):
            return f"{np.ravel(actual)[:6]}, not {np.ravel(wanted)[:6]}"
    return None


def _group_partial_terms(by_rank, axes):
    """Groups the arrays of the ranks whose mesh positions differ only along partial axes."""
    groups = defaultdict(list)
    positions = np.ndindex(*[axis.size for axis in axes])
    for position, local in zip(positions, by_rank, strict=True):
        key = [0 if axis.reducer else index for index, axis in zip(position, axes, strict=True)]
        groups[tuple(key)].append(local.array)
    return groups


def _shard_at(array, position, axes):
    """Returns the shard of a full array that belongs to a mesh position."""
    for index, axis in zip(position, axes, strict=True):
        if axis.sharded_dim is not None:
            length = ceil(array.shape[axis.sharded_dim] / axis.size)
            bounds = [index * length, (index + 1) * length]
            _, array, _ = np.split(array, bounds, axis=axis.sharded_dim)
    return array
