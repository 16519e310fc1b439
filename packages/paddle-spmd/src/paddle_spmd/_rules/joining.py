"""Ops that join tensors, or split one."""

from collections.abc import Sequence

from paddle_spmd._inference.description import WHOLE, Description
from paddle_spmd._inference.merges import cheapest
from paddle_spmd._inference.policy import Policy
from paddle_spmd._rules.registry import rule
from paddle_spmd._rules.shapes import agree, along, expect_at_least, factors, resolve
from paddle_spmd._sharding import Shape

_JOINING = Policy(cheapest, stacks=True, passes=True)


def _check_alike(shapes: Sequence[Shape], but: int | None = None) -> None:
    columns = (sizes for dim, sizes in enumerate(zip(*set(shapes), strict=False)) if dim != but)
    if len(set(map(len, shapes))) != 1 or not all(agree(*sizes) for sizes in columns):
        raise ValueError(f"x has the shapes {[list(shape) for shape in shapes]}, which do not join")


@rule("stack", _JOINING, backward=Policy())
def stack(x: Sequence[Shape], /, axis: int = 0) -> Description:
    _check_alike(x)
    output = factors(x[0])
    output.insert(resolve(axis, len(output) + 1, "the result"), WHOLE)
    return Description([factors(x[0])] * len(x), [output], linear=[range(len(x))], copies=True)


@rule("concat", _JOINING, backward=Policy())
def concat(x: Sequence[Shape], /, axis: int = 0) -> Description:
    first = x[0] if x else ()
    expect_at_least("x[0]", first, 1)
    joined = resolve(axis, len(first))
    _check_alike(x, but=joined)
    dims = factors(first)
    return Description([dims] * len(x), [dims], whole=[joined], linear=[range(len(x))], copies=True)


@rule("split_with_num", Policy(late=True))
def split_with_num(x: Shape, /, num: int, axis: int = 0) -> Description:
    expect_at_least("x", x, 1)
    dim = resolve(axis, len(x))
    if num < 1 or max(x[dim], 0) % num:
        raise ValueError(f"cannot split x {list(x)} into {num} equal parts along axis {axis}")
    return along(x, [dim], outputs=num, linear=[[0]], copies=True)


@rule("split", Policy(late=True))
def split(x: Shape, /, sections: Sequence[int], axis: int = 0) -> Description:
    """A section of -1 takes what is left."""
    expect_at_least("x", x, 1)
    dim = resolve(axis, len(x))
    left = x[dim] - sum(size for size in sections if size > 0)
    adds_up = x[dim] < 0 or left == 0 or (left > 0 and -1 in sections)
    if not (sections and adds_up) or min(sections) < -1:
        raise ValueError(f"cannot split x {list(x)} into {list(sections)} along axis {axis}")
    return along(x, [dim], outputs=len(sections), linear=[[0]], copies=True)


@rule("unbind unstack")
def unbind(x: Shape, /, axis: int = 0, num: int = 0) -> Description:
    """`num` is the number of outputs if the size along the axis is not known."""
    expect_at_least("x", x, 1)
    dim = resolve(axis, len(x))
    if x[dim] < 0 and num < 1:
        raise ValueError(f"x {list(x)} needs a known size along axis {axis}")
    part = [other for other in factors(x) if other != dim]
    count = num if x[dim] < 0 else x[dim]
    return Description([factors(x)], [part] * count, whole=[dim], linear=[[0]], copies=True)
