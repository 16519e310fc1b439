"""A model's computation, in a form that needs no Paddle."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from paddle_spmd._sharding import Shape


@dataclass(frozen=True, eq=False)
class Value:
    shape: Shape
    """A size that depends on the data is -1."""
    dtype: str
    itemsize: int
    layer: str = ""
    """The path of the layer that computed it, or that owns it."""
    constant: Any = None
    """If known before the run, its elements as a list, or the one number that they all equal.

    Paddle passes many attributes so.
    """

    @property
    def is_floating(self) -> bool:
        return "float" in self.dtype


Operand = Value | tuple[Value, ...] | None


@dataclass(frozen=True, eq=False)
class Op:
    """One of Paddle's ops, with Paddle's names in Paddle's order.

    Each operand and result of a `*_grad` op is named after an operand or result of `forward`: by
    that name if it is that value, and with `_grad` added if it is that value's gradient.
    """

    name: str
    operands: Mapping[str, Operand]
    attributes: Mapping[str, Any]
    results: Mapping[str, Operand]
    layer: str
    backward: bool = False
    """Whether it is part of the backward pass."""
    forward: "Op | None" = field(default=None, repr=False)
    """The op whose derivative it computes. None for those that start or add up gradients."""


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """The result of `trace`, for `propagate`. Its fields are not yet a stable interface."""

    sources: Mapping[str, Value]
    """Inputs, parameters and buffers by name. A tied parameter has several names."""
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]
    """The model's own, in a training graph too."""
    inputs: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    """Trainable or not. The sources that are neither inputs nor parameters are buffers."""
    loss: Value | None = None
    gradients: Mapping[Value, Value] = field(default_factory=dict)
    """Of each trainable parameter that the loss depends on."""

    @property
    def training(self) -> bool:
        return self.loss is not None

    def __repr__(self) -> str:
        return f"<Graph of {len(self.ops)} ops>"


def values_in(operand: Operand) -> tuple[Value, ...]:
    return (operand,) if isinstance(operand, Value) else operand or ()


def map_values(operand: Operand, function: Callable[[Value], Any]) -> Any:
    """The same structure, with `function`'s answer in the place of each value."""
    if isinstance(operand, tuple):
        return tuple(map(function, operand))
    return operand and function(operand)


def all_values(named: Mapping[str, Operand]) -> list[Value]:
    """The values among an op's operands or results, in order."""
    return [value for operand in named.values() for value in values_in(operand)]


def forward_op_of(op: Op) -> Op | None:
    """Some ops' gradients are ordinary ops, which know nothing of the forward one."""
    return op.forward if op.name.endswith("_grad") else None
