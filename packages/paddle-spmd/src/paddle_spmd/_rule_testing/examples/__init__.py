"""For each built-in rule: its op in NumPy, and a way to draw valid arguments."""

from paddle_spmd._rule_testing.examples import (
    elementwise,
    indexing,
    layers,
    moving,
    products,
    reducing,
)
from paddle_spmd._rule_testing.examples.registry import EXAMPLES

__all__ = ["EXAMPLES"]

_FAMILIES = elementwise, indexing, layers, moving, products, reducing  # they register on import
