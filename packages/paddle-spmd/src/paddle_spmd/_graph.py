"""The graph IR: a model's ops and tensors, in a form that needs no Paddle."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from paddle_spmd._sharding import Mesh, Shape, Spec


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. Two values are equal only if they are the same object."""

    shape: Shape
    """A size that depends on the data is -1, unless tracing assumed a value for it."""
    dtype: str
    itemsize: int
    layer: str = ""
    """The path of the layer that computed the tensor, or that owns it."""
    constant: Any = None
    """The contents, if they are known before the run: a list, or one number for all elements.

    Paddle passes many attributes as such constant tensors.
    """

    @property
    def is_floating(self) -> bool:
        return "float" in self.dtype


RESHARD = "reshard"
"""The op for a `reshard` or `shard_tensor` in `forward`.

Its attribute `placements` has a pair for each mesh axis that it sets: the axis, and a dimension to
shard, None for replicated, or the name of a pending reduction. Other axes stay as they are.
"""

Operand = Value | tuple[Value, ...] | None


@dataclass(frozen=True, eq=False)
class Op:
    """One of Paddle's ops. Its operands, attributes and results have Paddle's names and order.

    The tensors of a `*_grad` op are named after those of `forward`: `x` is the forward op's `x`
    itself, and `x_grad` is its gradient.
    """

    name: str
    operands: Mapping[str, Operand]
    attributes: Mapping[str, Any]
    results: Mapping[str, Operand]
    layer: str
    backward: bool = False
    """Whether the op is part of the backward pass."""
    forward: "Op | None" = field(default=None, repr=False)
    """The op whose derivative this one computes. None for ops that seed or add up gradients."""


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A model's computation, as `trace` returns it and as `propagate` and `search` take it.

    A graph holds shapes and dtypes but no weights, and refers to nothing of Paddle's. Get one from
    `trace`, or from a loaded plan's `graph`. Its fields are part of the public interface, and are
    read-only.

    Attributes:
        sources: The inputs, parameters and buffers by name, each with a `shape` and a `dtype`. A
            tied parameter has several names.
        ops: The ops in the order of execution, each with a `name` and a `layer`.
        outputs: The model's own outputs. They do not include the loss of a training graph.
        inputs: The names of the sources that are the model's inputs.
        parameters: The names of the parameters, trainable or not. The remaining sources are
            buffers.
        loss: The loss of a training graph, or else None.
        gradients: The gradient of each trainable parameter that the loss depends on.
        mesh: The mesh of the model's own placements, or None if it has none.
        placements: The name and spec of each source that the model has sharded itself.
        assumptions: What tracing had to assume, such as the branch of a guard, as sentences.
        on_cpu: The graph that a CPU runs instead, where that differs: it has no flash attention.

    Example:
        ```python
        import paddle
        import paddle_spmd

        spec = paddle.static.InputSpec([8, 16], "float32", "x")
        graph = paddle_spmd.trace(paddle.nn.Linear(16, 4), [spec])
        print(graph.parameters)  # ('weight', 'bias')
        print(graph.sources["weight"].shape)  # (16, 4)
        ```
    """

    sources: Mapping[str, Value]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]
    inputs: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    loss: Value | None = None
    gradients: Mapping[Value, Value] = field(default_factory=dict)
    mesh: Mesh | None = None
    placements: tuple[tuple[str, Spec], ...] = ()
    assumptions: tuple[str, ...] = ()
    on_cpu: "Graph | None" = None

    @property
    def training(self) -> bool:
        """Whether the graph includes a loss and a backward pass."""
        return self.loss is not None

    def __repr__(self) -> str:
        return f"<Graph of {len(self.ops)} ops>"


def values_in(operand: Operand) -> tuple[Value, ...]:
    """Return the tensors of an operand, which may be one tensor, a list or absent."""
    return (operand,) if isinstance(operand, Value) else operand or ()


def map_values(operand: Operand, function: Callable[[Value], Any]) -> Any:
    """Return the operand's structure, with each value replaced by `function(value)`."""
    if isinstance(operand, tuple):
        return tuple(map(function, operand))
    return operand and function(operand)


def all_values(named: Mapping[str, Operand]) -> list[Value]:
    """Return the values among an op's operands or results, in order."""
    return [value for operand in named.values() for value in values_in(operand)]


def forward_op_of(op: Op) -> Op | None:
    """Return the op that a `*_grad` op differentiates, or None for any other op.

    Some gradients are computed by ordinary ops, which are sharded without regard to the forward op.
    """
    return op.forward if op.name.endswith("_grad") else None
