"""Helpers with which rules check shapes, resolve axes and name factors."""

import re
from collections.abc import Collection, Iterable, Sequence
from operator import index
from typing import Any

from paddle_spmd._inference.description import WHOLE, Description, Dim
from paddle_spmd._sharding import Shape

AxisList = int | Sequence[int]


def factors(shape: Shape, but: Collection[int] = ()) -> list[Dim]:
    """Return a factor for each dimension, named by its position. Those in `but` are `WHOLE`."""
    dims = range(len(shape))
    return [WHOLE if dim in but else dim for dim in dims] if but else [*dims]


def unsharded(shape: Shape) -> list[Dim]:
    """Return the dimensions of a tensor that is never sharded."""
    return [WHOLE] * len(shape)


def along(x: Shape, axes: Collection[int], outputs: int = 1, **more: Any) -> Description:
    """Describe an op that works along some dimensions, and treats the others as a batch."""
    dims = factors(x)
    return Description([dims], [dims] * outputs, whole=axes, **more)


def listed(axes: int | Iterable[int] | None) -> list[int]:
    if axes is None:
        return []
    return [axes] if isinstance(axes, int) else list(axes)


def resolve(axis: int, ndim: int, operand: str = "x") -> int:
    """Make a possibly negative axis non-negative. As in Paddle, a 0-D tensor has the axis 0."""
    limit = ndim or 1
    if not -limit <= index(axis) < limit:
        raise ValueError(f"axis {axis} is out of range for the {ndim} dimensions of {operand}")
    return axis % limit


def resolve_all(axes: int | Iterable[int] | None, ndim: int, operand: str = "x") -> list[int]:
    resolved = [resolve(axis, ndim, operand) for axis in listed(axes)]
    if len(resolved) > 1 and len(set(resolved)) < len(resolved):
        raise ValueError(f"the axes {axes} name a dimension of {operand} twice")
    return resolved


def agree(*sizes: int) -> bool:
    """Return whether all of the known sizes are equal."""
    return len(set(sizes) - {-1}) <= 1


def expect(operand: str, shape: Shape, *allowed: Sequence[int]) -> None:
    """Raise unless `shape` is one of those allowed, in which -1 is any size."""
    for sizes in allowed:
        if len(shape) == len(sizes):
            for size, other in zip(shape, sizes, strict=True):
                if size != other and size != -1 and other != -1:
                    break
            else:
                return
    wanted = " or ".join(str(list(sizes)).replace("-1", "*") for sizes in allowed)
    raise ValueError(f"{operand} must have the shape {wanted}, not {list(shape)}")


def expect_at_least(operand: str, shape: Shape, ndim: int) -> None:
    if len(shape) < ndim:
        raise ValueError(f"{operand} needs {ndim} or more dimensions, not the shape {list(shape)}")


def channels_last(data_format: str) -> bool:
    if data_format.upper() != "ANYLAYOUT" and not re.fullmatch("NC[DHWL]*|N[DHWL]+C", data_format):
        raise ValueError(f"data_format must be such as NCHW or NHWC, not {data_format!r}")
    return data_format.endswith("C")


def broadcast(**shapes: Shape) -> tuple[list[list[Dim]], list[Dim]]:
    """Return the dimensions of operands that broadcast together, and those of their result."""
    ndim = max(map(len, shapes.values()))
    sizes = [1] * ndim
    for shape in shapes.values():
        for dim, size in enumerate(shape, ndim - len(shape)):
            if size != 1 and sizes[dim] in (1, -1):
                sizes[dim] = size
            elif size not in (1, -1, sizes[dim]):
                named = " and ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
                raise ValueError(f"the shapes of {named} do not broadcast")
    operands = [
        [
            WHOLE if size == 1 and sizes[dim] != 1 else dim
            for dim, size in enumerate(shape, ndim - len(shape))
        ]
        for shape in shapes.values()
    ]
    return operands, list(range(ndim))


def stretch(operand: str, shape: Shape, target: Shape, dims: Sequence[Dim]) -> list[Dim]:
    """Return the dimensions of an operand that is broadcast to `target`, which has `dims`."""
    extra = len(target) - len(shape)
    if extra < 0 or not all(
        s == 1 or agree(s, t) for s, t in zip(shape, target[extra:], strict=True)
    ):
        raise ValueError(f"{operand} {list(shape)} does not broadcast to {list(target)}")
    return [
        WHOLE if size == 1 and target[dim] != 1 else dims[dim]
        for dim, size in enumerate(shape, extra)
    ]
