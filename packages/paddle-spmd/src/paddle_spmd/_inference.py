"""From an op's description and the shardings at hand to a sound way of running it."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from paddle_spmd._description import Description, Dim, Factor
from paddle_spmd._sharding import Mesh, Reduction, Sharding

Cuts = dict[Factor, tuple[str, ...]]
Partial = frozenset[tuple[str, Reduction]]


class Strategy(NamedTuple):
    """With inputs sharded so, the op runs on each device alone and gives outputs sharded so."""

    inputs: tuple[Sharding, ...]
    outputs: tuple[Sharding, ...]


def infer_forward(op: Description, mesh: Mesh, inputs: Sequence[Sharding]) -> Strategy:
    """Keep as much of the inputs' shardings as the op allows."""
    cuts = _choose_cuts(op, mesh, op.inputs, inputs)
    shared = [inputs[index].partial for index in op.linear]
    taken = {axis for axes in cuts.values() for axis in axes}
    passing = frozenset(
        (axis, kind)
        for axis, kind in (frozenset.intersection(*shared) if shared else ())
        if kind in (Reduction.SUM, Reduction.AVG) and axis not in taken
    )
    return _strategy(op, cuts, passing)


def infer_backward(op: Description, mesh: Mesh, outputs: Sequence[Sharding]) -> Strategy:
    """Keep as much of the outputs' shardings as the op allows."""
    return _strategy(op, _choose_cuts(op, mesh, op.outputs, outputs), frozenset())


def _choose_cuts(
    op: Description, mesh: Mesh, operands: Sequence[Sequence[Dim]], shardings: Sequence[Sharding]
) -> Cuts:
    """Paddle's tie-breaking: a factor that survives the op beats one that is reduced, and
    otherwise the earlier operand and dimension win."""
    wishes = sorted(_wishes(operands, shardings), key=lambda wish: wish[0] in op.reduced)
    cuts: Cuts = {}
    taken: set[str] = set()
    for factor, wished in wishes:
        granted = cuts.get(factor, ())
        if factor in op.whole or wished[: len(granted)] != granted:
            continue
        for axis in wished[len(granted) :]:
            if axis in taken or not _divides(op, mesh, factor, (*granted, axis)):
                break
            taken.add(axis)
            granted = cuts[factor] = (*granted, axis)
    return cuts


def _wishes(
    operands: Sequence[Sequence[Dim]], shardings: Sequence[Sharding]
) -> Iterator[tuple[Factor, tuple[str, ...]]]:
    for dims, sharding in zip(operands, shardings, strict=True):
        for dim, axes in zip(dims, sharding.dims, strict=True):
            if axes and (factor := _outermost(dim)) is not None:
                yield factor, axes


def _divides(op: Description, mesh: Mesh, factor: Factor, axes: tuple[str, ...]) -> bool:
    size = op.even.get(factor)
    return size is None or (size > 0 and size % prod(mesh[axis] for axis in axes) == 0)


def _strategy(op: Description, cuts: Cuts, passing: Partial) -> Strategy:
    def sharding(dims: Sequence[Dim], partial: Partial) -> Sharding:
        factors = map(_outermost, dims)
        return Sharding(tuple(() if f is None else cuts.get(f, ()) for f in factors), partial)

    left = {(axis, kind) for factor, kind in op.reduced.items() for axis in cuts.get(factor, ())}
    return Strategy(
        tuple(
            sharding(dims, passing if index in op.linear else frozenset())
            for index, dims in enumerate(op.inputs)
        ),
        tuple(sharding(dims, passing | left) for dims in op.outputs),
    )


def _outermost(dim: Dim) -> Factor | None:
    """Only this factor's parts are contiguous chunks of the dimension."""
    if isinstance(dim, tuple):
        return dim[0] if dim else None
    return dim
