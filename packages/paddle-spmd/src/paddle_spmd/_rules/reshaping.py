"""Ops that rearrange dimensions."""

from collections.abc import Sequence
from math import gcd, prod

from paddle_spmd._description import WHOLE, Description, Dim, Factor
from paddle_spmd._rules.registry import rule
from paddle_spmd._rules.shapes import factors, resolve, resolve_all
from paddle_spmd._sharding import Shape


@rule("transpose transpose2")
def transpose(x: Shape, /, perm: Sequence[int]) -> Description:
    order = resolve_all(perm, len(x))
    if len(order) != len(x):
        raise ValueError(f"perm {list(perm)} does not order the {len(x)} dimensions of x")
    return Description([factors(x)], [order], linear=[0])


@rule("reshape reshape2")
def reshape(x: Shape, /, shape: Sequence[int]) -> Description:
    """In `shape`, 0 copies a size of `x`, and -1 takes what is left."""
    if min(x, default=1) <= 0:
        return _reshape_without_sizes(x, shape)
    sizes = [x[dim] if size == 0 and dim < len(x) else size for dim, size in enumerate(shape)]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = prod(x) // -prod(sizes)
    if min(sizes, default=1) < 1 or prod(sizes) != prod(x):
        raise ValueError(f"x {list(x)} cannot take the shape {list(shape)}")
    return _regroup(x, tuple(sizes))


def _regroup(before: Shape, after: Shape) -> Description:
    """Runs of dimensions with equal products share their outermost factor, and nothing else."""
    shapes = before, after
    dims: list[list[Dim]] = [[WHOLE] * len(shape) for shape in shapes]
    # Each dimension by the number of elements outside it. A run starts where both shapes have one.
    starts = [{prod(s[:dim]): dim for dim, size in enumerate(s) if size > 1} for s in shapes]
    even: dict[Factor, int] = {}
    for outside in starts[0].keys() & starts[1].keys():
        sizes = [shape[start[outside]] for shape, start in zip(shapes, starts, strict=True)]
        shared = gcd(*sizes)
        if sizes[0] != sizes[1]:
            even[outside] = shared
        for side, size in enumerate(sizes):
            rest = f"rest of {outside} on side {side}"
            dims[side][starts[side][outside]] = outside if size == shared else (outside, rest)
    return Description(dims[:1], dims[1:], even=even, linear=[0])


def _reshape_without_sizes(x: Shape, shape: Sequence[int]) -> Description:
    """With an unknown or empty size, only the leading copied dimensions are sure to correspond."""
    kept = next((dim for dim, size in enumerate(shape) if size or dim >= len(x)), len(shape))
    before, after = ([dim if dim < kept else WHOLE for dim in range(len(s))] for s in (x, shape))
    return Description([before], [after], linear=[0])


@rule("flatten")
def flatten(x: Shape, /, start_axis: int = 1, stop_axis: int = 1) -> Description:
    start, stop = resolve(start_axis, len(x)), resolve(stop_axis, len(x))
    if start > stop:
        raise ValueError(f"start_axis {start_axis} comes after stop_axis {stop_axis}")
    merged = [dim for dim in range(start, stop + 1) if x and x[dim] != 1]
    dims = factors(x)
    output = [*dims[:start], tuple(merged), *dims[stop + 1 :]]
    even: dict[Factor, int] = {merged[0]: x[merged[0]]} if len(merged) > 1 else {}
    whole = set(range(start, stop + 1)) - set(merged[:1])
    return Description([dims], [output], whole=whole, even=even, linear=[0])


@rule("squeeze")
def squeeze(x: Shape, /, axis: int | Sequence[int] = ()) -> Description:
    axes = [resolve(one, len(x)) for one in (axis if isinstance(axis, Sequence) else [axis])]
    dropped = [dim for dim in axes or range(len(x)) if x and x[dim] == 1]
    output = [dim for dim in factors(x) if dim not in dropped]
    return Description([factors(x)], [output], whole=dropped)


@rule("unsqueeze unsqueeze2")
def unsqueeze(x: Shape, /, axis: int | Sequence[int]) -> Description:
    """The axes are inserted one after another."""
    output = factors(x)
    for position in axis if isinstance(axis, Sequence) else [axis]:
        output.insert(resolve(position, len(output) + 1), WHOLE)
    return Description([factors(x)], [output])
