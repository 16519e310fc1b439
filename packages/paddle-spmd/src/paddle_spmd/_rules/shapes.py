"""What rules need to know about shapes and axes."""

from collections.abc import Iterable, Sequence
from operator import index

from paddle_spmd._description import WHOLE, Dim
from paddle_spmd._sharding import Shape


def factors(shape: Shape) -> list[Dim]:
    """A factor for each dimension, named by its position."""
    return list(range(len(shape)))


def resolve(axis: int, ndim: int) -> int:
    """A possibly negative axis, from the front. As in Paddle, a 0-D tensor has the axis 0."""
    limit = max(ndim, 1)
    if not -limit <= index(axis) < limit:
        raise ValueError(f"axis {axis} is out of range for {ndim} dimensions")
    return axis % limit


def resolve_all(axes: int | Iterable[int], ndim: int) -> list[int]:
    resolved = [resolve(axis, ndim) for axis in (axes if isinstance(axes, Iterable) else [axes])]
    if len(set(resolved)) < len(resolved):
        raise ValueError(f"the axes {axes} name a dimension twice")
    return resolved


def agree(*sizes: int) -> bool:
    return len(set(sizes) - {-1}) <= 1


def broadcast(shapes: Sequence[Shape]) -> tuple[list[list[Dim]], list[Dim]]:
    """The dimensions of operands that broadcast together, and of their result."""
    ndim = max(map(len, shapes))
    stretched = set()
    for back in range(-ndim, 0):
        sizes = [shape[back] for shape in shapes if len(shape) >= -back and shape[back] != 1]
        if not agree(*sizes):
            raise ValueError(f"the shapes {[list(shape) for shape in shapes]} do not broadcast")
        if sizes:
            stretched.add(ndim + back)
    operands = [
        [
            WHOLE if size == 1 and factor in stretched else factor
            for factor, size in enumerate(shape, ndim - len(shape))
        ]
        for shape in shapes
    ]
    return operands, list(range(ndim))
