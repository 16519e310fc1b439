"""Simulated devices: splits an array into shards as a sharding says, and reassembles it."""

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
    """A sharded run does not compute the result of the unsharded run.

    `verify` and `verify_rule` raise it, with a message that names the op and the difference.
    """


def distribute(
    array: Array, sharding: Sharding, mesh: Mesh, rng: np.random.Generator | None = None
) -> Shards:
    """Return each device's shard of an array.

    With `rng`, a partial value is split into random terms. Without it, the terms are those that a
    reshard would make.
    """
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
    """Return the full tensor, once for each replica.

    Raises:
        VerificationError: A shard has the wrong shape.
    """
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
    """Return `count` stacked arrays that the reduction `kind` combines into `full`."""
    shape = (count, *full.shape)
    terms = np.broadcast_to(full, shape).copy()
    if kind in (Reduction.SUM, Reduction.PRODUCT):
        terms[1:] = 1 if kind is Reduction.PRODUCT else 0
    if rng is None or full.dtype.kind != "f":
        return terms
    # The noise has fractions, so that an op which rounds each term is caught.
    noise = rng.integers(4, 20, shape).astype(full.dtype) / 4
    if kind in (Reduction.MAX, Reduction.MIN):
        noise -= noise.min(axis=0)
        return np.asarray(terms - noise if kind is Reduction.MAX else terms + noise)
    moved = np.roll(noise, 1, axis=0)
    return np.asarray(terms * noise / moved if kind is Reduction.PRODUCT else terms + noise - moved)
