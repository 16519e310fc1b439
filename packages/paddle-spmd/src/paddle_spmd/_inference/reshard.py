"""The cheapest collectives that take a tensor from one sharding to another."""

from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import count
from math import prod
from typing import NamedTuple

from paddle_spmd._inference.operation import commute
from paddle_spmd._sharding import Axes, Mesh, Reduction, Shape, Sharding, Spec

_MAX_AXES = 4


class Step(NamedTuple):
    """One step of a `reshard`, along one mesh axis.

    Attributes:
        kind: `all_reduce`, `reduce_scatter`, `all_gather` or `all_to_all`, or one of two local
            steps. `slice` keeps a part of a replicated tensor, and `make_partial` fills the other
            devices' terms with neutral values.
        axis: The mesh axis whose devices take part.
        before: The tensor's sharding before the step.
        after: Its sharding after the step.
        bytes: The size of each device's input, or of the largest if the shards are uneven.
        sent: The bytes that each device sends, assuming a ring.
    """

    kind: str
    axis: str
    before: Sharding
    after: Sharding
    bytes: int
    sent: float


def bytes_sent(kind: str, size: float, devices: int) -> float:
    """Return the bytes that each device of a ring sends, for an input of `size` bytes."""
    others = devices - 1
    shares = {"all_gather": devices, "all_reduce": 2, "reduce_scatter": 1, "all_to_all": 1}
    return shares.get(kind, 0) * others * size / devices


def reshard(
    shape: Shape, mesh: Mesh, source: Spec | Sharding, target: Spec | Sharding, *, itemsize: int = 4
) -> list[Step]:
    """Find the cheapest collectives that take a tensor from one sharding to another.

    The steps send the fewest bytes, and among such sequences use the fewest collectives. Paddle
    itself may choose others: `propagate` predicts those.

    Args:
        shape: The tensor's full shape.
        mesh: The devices.
        source: The sharding that the tensor has.
        target: The sharding that it should have.
        itemsize: The bytes of one element.

    Returns:
        The steps in order. The list is empty if the shardings are equal.

    Raises:
        ValueError: A size is not known, a sharding does not fit the shape or the mesh or has
            reductions that do not commute, the two use more than 4 mesh axes, or `itemsize` is
            below 1.

    Example:
        ```python
        from paddle_spmd import Mesh
        from paddle_spmd.rules import reshard

        (step,) = reshard((8, 16), Mesh(mp=4), ("mp", None), (None, "mp"))
        print(step.kind, step.axis, step.bytes)  # all_to_all mp 128
        ```
    """
    shape, source, target = tuple(shape), Sharding.of(source), Sharding.of(target)
    for role, sharding in ("source", source), ("target", target):
        try:
            sharding.check(shape, mesh)
            if not commute({kind for _, kind in sharding.partial}):
                raise ValueError(f"the value of {sharding} depends on the order of its reductions")
        except ValueError as error:
            raise ValueError(f"reshard: {role}: {error}") from None
    if min(shape, default=0) < 0:
        raise ValueError(f"reshard: counting bytes needs every size, not {list(shape)}")
    if itemsize < 1:
        raise ValueError(f"reshard: itemsize must be 1 or more, not {itemsize}")
    axes = [axis for axis in mesh if axis in source.axes + target.axes]
    if len(axes) > _MAX_AXES:
        raise ValueError(f"reshard: plans for up to {_MAX_AXES} mesh axes, not {axes}")
    axes += [axis for axis in mesh if axis not in axes][: _MAX_AXES - len(axes)]

    # This is Dijkstra's algorithm over shardings. The counter breaks ties between equal costs.
    order, reached = count(), set()
    frontier: list[tuple[float, int, int, int, Sharding, list[Step]]] = [(0, 0, 0, 0, source, [])]
    while True:
        sent, collectives, _, _, before, steps = heappop(frontier)
        if before == target:
            return steps
        if before not in reached:
            reached.add(before)
            size = prod(before.local_shape(shape, mesh)) * itemsize
            for kind, axis, after in _next_steps(before, target, axes):
                step = Step(kind, axis, before, after, size, bytes_sent(kind, size, mesh[axis]))
                collective_count = collectives + 1 if step.sent else collectives
                cost = round(sent + step.sent, 6), collective_count, len(steps)
                if after not in reached:
                    heappush(frontier, (*cost, next(order), after, [*steps, step]))


def _next_steps(
    current: Sharding, target: Sharding, axes: list[str]
) -> Iterator[tuple[str, str, Sharding]]:
    """Yield the kind, axis and resulting sharding of each step that can be taken next.

    Only a dimension's innermost axis can be removed, and a new axis becomes the innermost.
    """
    pending, wanted = dict(current.partial), dict(target.partial)
    for axis in axes:
        dims = tuple(own[:-1] if own[-1:] == (axis,) else own for own in current.dims)
        partial = frozenset(term for term in current.partial if term[0] != axis)
        if axis in pending:
            to_replicated, to_sharded = "all_reduce", "reduce_scatter"
        elif dims != current.dims:
            to_replicated, to_sharded = "all_gather", "all_to_all"
        elif axis not in current.axes:
            to_replicated, to_sharded = None, "slice"
        else:
            continue
        if to_replicated:
            yield to_replicated, axis, Sharding(dims, partial)
        for dim in range(len(dims)):
            yield to_sharded, axis, Sharding(_extended(dims, dim, axis), partial)
        # A shard padded with zeros is a term of a sum.
        is_free = not to_replicated or (axis not in pending and wanted.get(axis) is Reduction.SUM)
        if axis in wanted and is_free and partial <= target.partial:
            yield "make_partial", axis, Sharding(dims, partial | {(axis, wanted[axis])})


def _extended(dims: tuple[Axes, ...], dim: int, axis: str) -> tuple[Axes, ...]:
    return (*dims[:dim], (*dims[dim], axis), *dims[dim + 1 :])
