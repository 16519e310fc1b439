"""References and examples by the name of their rule, and helpers that the families share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from paddle_spmd._rule_testing.draw import Draw
from paddle_spmd._rule_testing.query import Example, Reference
from paddle_spmd._sharding import Shape
from paddle_spmd._simulator import Array

Arguments = list[Any]

EXAMPLES: dict[str, tuple[Reference, Example]] = {}


def example(names: str, reference: Reference) -> Callable[[Example], Example]:
    def register(function: Example) -> Example:
        EXAMPLES.update(dict.fromkeys(names.split(), (reference, function)))
        return function

    return register


def narrowed(draw: Draw, shape: Shape) -> Shape:
    """Draw a shape that broadcasts to `shape`."""
    kept = shape[min(draw.choice([0, 0, 1, 2]), len(shape)) :]
    return tuple(draw.choice([size, size, size, 1]) for size in kept)


def optional(draw: Draw, shape: Shape) -> Array | None:
    return draw.choice([draw.floats(shape), draw.floats(shape), None])


def softmax(x: Array, axis: int = -1) -> Array:
    return np.asarray(np.exp(x) / np.exp(x).sum(axis, keepdims=True))
