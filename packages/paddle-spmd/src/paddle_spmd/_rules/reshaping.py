"""Ops that rearrange dimensions."""

from collections.abc import Sequence
from math import gcd, prod

from paddle_spmd._inference.description import WHOLE, Description, Dim, Factor
from paddle_spmd._inference.merges import outermost
from paddle_spmd._inference.policy import ELEMENTWISE, Policy
from paddle_spmd._rules.registry import rule
from paddle_spmd._rules.shapes import AxisList, factors, listed, resolve, resolve_all
from paddle_spmd._sharding import Shape

_VIEW = Policy(outermost, stacks=True, passes=True)

# Each unknown size is replaced by a different large prime, which shares no factor with any other.
_UNKNOWN = [2**62 - below for below in (57, 87, 117, 143, 153, 167, 171, 195, 203)]


def _view(
    before: Sequence[Dim], after: Sequence[Dim], even: dict[Factor, int] | None = None
) -> Description:
    return Description([before], [after], even=even or {}, linear=[[0]], copies=True)


@rule("transpose transpose2", _VIEW)
def transpose(x: Shape, /, perm: Sequence[int]) -> Description:
    order = resolve_all(perm, len(x))
    if len(order) != len(x):
        raise ValueError(f"perm {list(perm)} does not order the {len(x)} dimensions of x")
    return _view(factors(x), order)


@rule("reshape reshape2", _VIEW, backward=Policy(passes=True))
def reshape(x: Shape, /, shape: Sequence[int]) -> Description:
    """In `shape`, -1 takes what is left, and 0 copies a size of `x` unless `x` is empty."""
    before = [_UNKNOWN[dim] if size < 0 else size for dim, size in enumerate(x)]
    after = [
        before[dim] if size == 0 and dim < len(x) and all(x) else size
        for dim, size in enumerate(shape)
    ]
    is_valid = min(after, default=0) >= -1 and after.count(-1) < 2
    if is_valid and all(x) and all(after):
        if -1 in after:
            after[after.index(-1)] = prod(before) // -prod(after)
        if prod(before) == prod(after):
            return _regroup(before, after)
        is_valid = -1 in x
    elif not (0 in x and (0 in after or -1 in after)):
        is_valid = False
    if not is_valid:
        raise ValueError(f"x {list(x)} cannot take the shape {list(shape)}")
    return _match_ends(before, [a if s >= 0 else -1 for s, a in zip(shape, after, strict=True)])


def _regroup(before: Sequence[int], after: Sequence[int]) -> Description:
    """Walk both shapes from the outside, peeling off the factors that they share."""
    shapes = before, after
    parts: list[list[list[Factor]]] = [[[] for _ in shape] for shape in shapes]
    left = [[[dim, size] for dim, size in enumerate(shape)] for shape in shapes]
    sizes: dict[Factor, int] = {}
    while left[0] and left[1]:
        fronts = left[0][0][1], left[1][0][1]
        if fronts.count(1) == 1:
            del left[fronts.index(1)][0]
            continue
        if (shared := gcd(*fronts)) > 1 or fronts == (1, 1):
            factor = len(sizes)
            sizes[factor] = -1 if shared in _UNKNOWN else shared
            for side in 0, 1:
                parts[side][left[side][0][0]].append(factor)
                left[side][0][1] //= shared
                if left[side][0][1] == 1:
                    del left[side][0]
            continue
        # No dimensions correspond until both sides have passed the same number of elements.
        passed = [1, 1]
        while passed[0] != passed[1] or passed[0] == 1:
            side = 1 if passed[1] < passed[0] else 0
            dim, size = left[side].pop(0)
            parts[side][dim].append("unmatched")
            passed[side] *= size
    dims = [[own[0] if len(own) == 1 else tuple(own) for own in side] for side in parts]
    even = {
        f: sizes[f] for side in parts for own in side if len(own) > 1 for f in own if f in sizes
    }
    return Description(
        dims[:1], dims[1:], whole=["unmatched"], even=even, linear=[[0]], copies=True
    )


def _match_ends(before: Sequence[int], after: Sequence[int]) -> Description:
    """When the element count is unknown, match only the equal dimensions at either end."""
    dims: list[list[Dim]] = [[WHOLE] * len(before), [WHOLE] * len(after)]
    shorter = min(len(before), len(after))
    for end in range(shorter), range(-1, -1 - shorter, -1):
        for dim in end:
            if before[dim] != after[dim] or not dims[0][dim] == dims[1][dim] == WHOLE:
                break
            dims[0][dim] = dims[1][dim] = dim
    return _view(dims[0], dims[1])


@rule("flatten", _VIEW, backward=Policy())
def flatten(x: Shape, /, start_axis: int = 1, stop_axis: int = 1) -> Description:
    start, stop = resolve(start_axis, len(x)), resolve(stop_axis, len(x))
    if start > stop:
        raise ValueError(f"start_axis {start_axis} comes after stop_axis {stop_axis}")
    ones = [dim for dim in range(start, stop + 1) if x and x[dim] == 1 and start < stop]
    merged = [dim for dim in range(start, stop + 1) if x and dim not in ones]
    dims = factors(x, but=ones)
    output = [*dims[:start], merged[0] if len(merged) == 1 else tuple(merged), *dims[stop + 1 :]]
    return _view(dims, output, {dim: x[dim] for dim in merged} if len(merged) > 1 else {})


@rule("squeeze", ELEMENTWISE)
def squeeze(x: Shape, /, axis: AxisList = ()) -> Description:
    axes = [resolve(one, len(x)) for one in listed(axis)]
    dropped = [dim for dim in axes or range(len(x)) if x and x[dim] == 1]
    return _view(factors(x, but=dropped), [dim for dim in factors(x) if dim not in dropped])


@rule("unsqueeze unsqueeze2", ELEMENTWISE)
def unsqueeze(x: Shape, /, axis: AxisList) -> Description:
    """The axes are inserted one after another."""
    output = factors(x)
    for position in listed(axis):
        output.insert(resolve(position, len(output) + 1, "the result"), WHOLE)
    return _view(factors(x), output)
