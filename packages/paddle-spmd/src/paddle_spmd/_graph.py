"""A model's computation, in a form that needs no Paddle."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paddle_spmd._sharding import Shape


@dataclass(frozen=True, eq=False)
class Value:
    shape: Shape
    itemsize: int
    layer: str = ""
    """The path of the layer that computed it."""
    constant: Any = None
    """The number or list, if it is known before the run. Paddle passes many attributes so."""


Operand = Value | tuple[Value, ...] | None


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    operands: Mapping[str, Operand]
    attributes: Mapping[str, Any]
    results: tuple[Value, ...]
    layer: str


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """The result of `trace`, for `propagate`. Its fields are not yet a stable interface."""

    sources: Mapping[str, Value]
    """Inputs, parameters and buffers by name. A tied parameter has several names."""
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]

    def __repr__(self) -> str:
        return f"<Graph of {len(self.ops)} ops>"


def values_in(operand: Operand) -> tuple[Value, ...]:
    return (operand,) if isinstance(operand, Value) else operand or ()
