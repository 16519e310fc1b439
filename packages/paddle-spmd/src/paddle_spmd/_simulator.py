"""Simulated devices: a tensor is cut into pieces as a sharding says, and put together again."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paddle_spmd._sharding import Device, Mesh, Reduction, Shape, Sharding

Array = NDArray[Any]
Shards = Mapping[Device, Array]

_COMBINE: dict[Reduction, Callable[..., Any]] = {
    Reduction.SUM: np.sum,
    Reduction.MAX: np.max,
    Reduction.MIN: np.min,
    Reduction.PRODUCT: np.prod,
    Reduction.AVG: np.mean,
    Reduction.ANY: np.any,
    Reduction.ALL: np.all,
}


class VerificationError(AssertionError):
    """A sharded run does not give the result of the unsharded one."""


def distribute(
    array: Array, sharding: Sharding, mesh: Mesh, rng: np.random.Generator | None = None
) -> Shards:
    """With `rng`, partial values are random terms. Otherwise they are as a reshard makes them."""
    terms: dict[Device, Array] = {(): array}
    pending = sorted(sharding.partial)
    for axis, kind in pending:
        terms = {
            (*key, index): term
            for key, full in terms.items()
            for index, term in enumerate(_terms(full, kind, mesh[axis], rng))
        }
    along = [list(mesh).index(axis) for axis, _ in pending]
    return {
        device: terms[tuple(device[i] for i in along)][_box(array.shape, sharding, mesh, device)]
        for device in mesh.positions()
    }


def assemble(shards: Shards, sharding: Sharding, shape: Shape, mesh: Mesh) -> list[Array]:
    """The whole tensor, once for each replica. Raises if a piece has the wrong shape."""
    pending = sorted(sharding.partial)
    replicating = [axis for axis in mesh if axis not in sharding.axes]
    along = [*replicating, *(axis for axis, _ in pending)]
    stack = np.zeros([*map(mesh.__getitem__, along), *shape], next(iter(shards.values())).dtype)
    for device, shard in shards.items():
        position = dict(zip(mesh, device, strict=True))
        target = stack[(*map(position.__getitem__, along), *_box(shape, sharding, mesh, device))]
        if shard.shape != target.shape:
            raise VerificationError(
                f"the device {position} holds the shape {list(shard.shape)}, "
                f"not {list(target.shape)}"
            )
        target[...] = shard
    for _, kind in pending:
        stack = _COMBINE[kind](stack, axis=len(replicating))
    return list(np.reshape(stack, (mesh.devices(replicating), *shape)))


def _box(shape: Shape, sharding: Sharding, mesh: Mesh, device: Device) -> tuple[Any, ...]:
    return (*(slice(span.start, span.stop) for span in sharding.box(shape, mesh, device)), ...)


def _terms(full: Array, kind: Reduction, count: int, rng: np.random.Generator | None) -> Array:
    """`count` arrays that `kind` reduces to `whole`."""
    shape = (count, *full.shape)
    terms = np.broadcast_to(full, shape).copy()
    if kind in (Reduction.SUM, Reduction.PRODUCT):
        terms[1:] = kind is Reduction.PRODUCT
    if rng is None or full.dtype.kind != "f":
        return terms
    noise = rng.integers(4, 20, shape).astype(full.dtype) / 4  # fractions, which a cast rounds
    if kind in (Reduction.MAX, Reduction.MIN):
        noise -= noise.min(axis=0)
        return np.asarray(terms - noise if kind is Reduction.MAX else terms + noise)
    moved = np.roll(noise, 1, axis=0)
    return np.asarray(terms * noise / moved if kind is Reduction.PRODUCT else terms + noise - moved)
