"""Ops that read or write elements at the positions in an index tensor."""

from collections.abc import Sequence

from paddle_spmd._inference.description import WHOLE, Description, Dim, Factor
from paddle_spmd._inference.policy import STACKING, Policy
from paddle_spmd._rules.registry import rule
from paddle_spmd._rules.shapes import (
    agree,
    expect,
    expect_at_least,
    factors,
    resolve,
    stretch,
    unsharded,
)
from paddle_spmd._sharding import Reduction, Shape


def _positions(index: Shape) -> list[Dim]:
    return [f"i{dim}" for dim in range(len(index))]


@rule("embedding lookup_table_v2")
def embedding(x: Shape, weight: Shape, /, *_: object) -> Description:
    """A shard of the vocabulary returns zeros for the ids that it lacks, making a partial sum."""
    expect("weight", weight, [-1, -1])
    return Description([factors(x), "vw"], [[*factors(x), "w"]], {"v": Reduction.SUM}, linear=[[1]])


@rule("c_embedding", Policy(heeds=[1, 0]))
def c_embedding(weight: Shape, x: Shape, /, *_: object) -> Description:
    op = embedding(x, weight)
    return Description(op.inputs[::-1], op.outputs, op.reduced, linear=[[0]])


@rule("one_hot")
def one_hot(x: Shape, /, *_: object) -> Description:
    return Description([factors(x)], [[*factors(x), WHOLE]])


@rule("gather")
@rule("index_select", STACKING)
def gather(x: Shape, index: Shape, /, axis: int = 0) -> Description:
    expect_at_least("x", x, 1)
    expect("index", index, [-1], [-1, 1], [])
    dim, picked = resolve(axis, len(x)), _positions(index[:1])
    dims = factors(x, but=[dim])
    output = [*dims[:dim], *picked, *dims[dim + 1 :]]
    return Description([dims, picked + unsharded(index[1:])], [output], linear=[[0]], copies=True)


def _coordinates(x: Shape, index: Shape) -> tuple[list[Dim], list[Dim], list[Dim]]:
    """Return the dimensions of `x`, of an index of coordinates, and of the picked elements."""
    expect_at_least("index", index, 1)
    if not 0 <= index[-1] <= len(x):
        raise ValueError(f"the last size of index {list(index)} must be from 0 to {len(x)}")
    dims, rows = factors(x, but=range(index[-1])), _positions(index[:-1])
    return dims, [*rows, WHOLE], rows + dims[index[-1] :]


@rule("gather_nd")
def gather_nd(x: Shape, index: Shape, /) -> Description:
    *inputs, output = _coordinates(x, index)
    return Description(inputs, [output], linear=[[0]], copies=True)


@rule("scatter_nd_add", Policy(heeds=[1, 2]))
def scatter_nd_add(x: Shape, index: Shape, updates: Shape, /) -> Description:
    inputs = _coordinates(x, index)
    expect("updates", updates, index[:-1] + x[index[-1] :])
    rows: list[Factor] = [f"i{dim}" for dim in range(len(index) - 1)]
    reduced = dict.fromkeys(rows, Reduction.SUM)
    return Description(inputs, inputs[:1], reduced, linear=[[0, 2]], added=[0], shunned=rows)


@rule("scatter", Policy(heeds=[1, 2]))
def scatter(x: Shape, index: Shape, updates: Shape, /, *_: object) -> Description:
    expect_at_least("x", x, 1)
    expect("index", index, [-1], [-1, 1], [])
    if index:
        expect("updates", updates, [-1, *x[1:]])
    else:  # a scalar index also takes a single row
        expect("updates", updates, [-1, *x[1:]], x[1:])
    dims = factors(x, but=[0])
    return Description(
        [dims, unsharded(index), dims[len(x) - len(updates) :]], [dims], linear=[[0, 2]]
    )


@rule("index_put", Policy(heeds=[0]))
def index_put(x: Shape, indices: Sequence[Shape], value: Shape, /, *_: object) -> Description:
    """An index whose sizes match several dimensions is assumed to be a mask over all of them."""
    if not indices or len(indices) > len(x):
        raise ValueError(f"x {list(x)} cannot take {len(indices)} indices")
    reached = {0}
    for index in indices:
        masked = [dim for dim in reached if all(map(agree, index, x[dim:]))]
        reached = {dim + 1 for dim in reached} | {dim + len(index) for dim in masked}
    indexed = max(dim for dim in reached if dim <= len(x))
    dims = factors(x, but=range(indexed))
    kept = min(len(value), len(x) - indexed)
    rows = len(value) - kept
    written = unsharded(value[:rows]) + stretch("value", value[rows:], x, dims)
    return Description(
        [dims, *map(unsharded, indices), written], [dims], linear=[[0, len(indices) + 1]]
    )


def _alongside(x: Shape, index: Shape, axis: int) -> tuple[int, list[Dim]]:
    """Return the resolved axis, and the dimensions in which an index and `x` correspond."""
    expect("indices", index, [-1] * len(x))
    dim = resolve(axis, len(x), "arr")
    apart = [other for other, size in enumerate(x) if other == dim or size != index[other]]
    return dim, factors(x, but=apart)


@rule("take_along_axis")
def take_along_axis(arr: Shape, indices: Shape, /, axis: int) -> Description:
    dim, dims = _alongside(arr, indices, axis)
    picked = ["i" if position == dim else own for position, own in enumerate(dims)]
    return Description([dims, picked], [picked], linear=[[0]], copies=True)


@rule("put_along_axis")
def put_along_axis(
    arr: Shape, indices: Shape, values: Shape, /, axis: int, *_: object
) -> Description:
    """If `values` is larger than `indices`, only its leading corner is used."""
    dims = _alongside(arr, indices, axis)[1]
    ends = list(enumerate(values, len(indices) - len(values)))
    larger = [dim for dim, size in ends if dim >= 0 and size not in (1, indices[dim])]
    corner = tuple(min(size, indices[dim]) if dim in larger else size for dim, size in ends)
    written = stretch("values", corner, indices, dims)
    return Description([dims, dims, written], [dims], whole=larger)
