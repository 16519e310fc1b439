"""What an op's neighbours reveal about how Paddle runs it.

Dynamic mode runs some Python expressions with other kernels than the ops that they trace to. These
idioms are recognized by their pattern of ops, so the same ops written out by hand match too.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from paddle_spmd._graph import Graph, Op, Value, all_values, values_in
from paddle_spmd._prediction.quirks import quirk_of

_ATTENTION = "softmax", "flash_attn", "flashmask_attention"


class Idiom(Enum):
    """A Python expression that dynamic mode runs in its own way, or that has a known purpose."""

    SUBSCRIPT = auto()
    """`t[index]`, read or assigned to."""
    BROADCAST = auto()
    """An operand that `where` expands."""
    TENSOR_ARGUMENT = auto()
    """A distributed tensor in the place of a number or a shape."""
    HEADS = auto()
    """A reshape that splits a projection into attention heads."""
    SORTED_INDICES = auto()
    """An `argsort` of a trained tensor, whose indices are cast to a float."""
    ZERO_GRADIENT = auto()
    """A gradient op for which some result of its forward op is unused."""
    TRANSPOSED_PRODUCT = auto()
    """An `add` to the result of a `matmul` that has a transposed operand."""
    STAND_IN_LOSS = auto()
    """The gradient of the mean that tracing takes of an output, for want of a loss."""


class Context(NamedTuple):
    """What the graph around an op says about the op."""

    idiom: Idiom | None = None
    first: int = 0
    """In a subscript, the dimension of the op's `x` that is the first of `t`."""
    unread: tuple[int, ...] = ()
    """The positions of a gradient op's results that nothing needs."""
    weights: tuple[int, ...] = ()
    """The positions, among operands and then results, of weights and of their gradients."""


class ContextFinder:
    """Indexes the producers and users of a graph's values, to find each op's `Context`."""

    def __init__(self, graph: Graph, ops: Sequence[Op]) -> None:
        self._producer = {value: op for op in ops for value in all_values(op.results)}
        self._first_use = {v: op.name for op in reversed(ops) for v in all_values(op.operands)}
        self._plain: set[Value] = set()
        """The values that dynamic mode has as numbers, or as tensors that are not distributed."""
        for op in ops:
            if self._has_plain_results(op):
                self._plain.update(all_values(op.results))
        self._attention_layers = {op.layer for op in ops if op.name in _ATTENTION}
        self._outputs = set(graph.outputs)
        self._trained_indices = _indices_with_gradients(graph)
        self._weights = {
            *map(graph.sources.__getitem__, graph.parameters),
            *graph.gradients.values(),
        }
        for op in ops:  # `auto_cast` puts a cast between a weight and its use
            if op.name == "cast" and not self._weights.isdisjoint(ends := _ports(op)):
                self._weights.update(ends)

    def _has_plain_results(self, op: Op) -> bool:
        operands = all_values(op.operands)
        if op.name == "shape64":
            # `x.shape` traces to this op only for an unknown size, and is plain in dynamic mode.
            # Only `paddle.shape` asks for a known shape, and folding has removed that op's operand.
            return bool(operands)
        return self._plain.issuperset(operands)

    def context(self, op: Op) -> Context:
        weights = [at for at, value in enumerate(_ports(op)) if value in self._weights]
        return self._neighbours(op)._replace(weights=tuple(weights))

    def _neighbours(self, op: Op) -> Context:
        if op.backward:
            results = enumerate(all_values(op.results))
            return Context(
                self._gradient_idiom(op),
                unread=tuple([position for position, v in results if v not in self._first_use]),
            )
        if self._has_tensor_argument(op):
            return Context(Idiom.TENSOR_ARGUMENT)
        if op.name == "reshape" and op.layer in self._attention_layers and _splits_heads(op):
            return Context(Idiom.HEADS)
        if op.name == "argsort" and op.results["indices"] in self._trained_indices:
            return Context(Idiom.SORTED_INDICES)
        if op.name == "add" and any(map(self._is_transposed_product, all_values(op.operands))):
            return Context(Idiom.TRANSPOSED_PRODUCT)
        if op.name not in ("add", "gather_nd", "index_put"):
            return Context()
        (x, other, *_), (out,) = all_values(op.operands), all_values(op.results)
        match op.name, self._first_use.get(out):
            case "add", "where" if x.shape != out.shape and self._is_zeros(other):
                return Context(Idiom.BROADCAST)
            case "index_put", "transpose":
                return Context(Idiom.SUBSCRIPT)
            case "gather_nd", use if self._producer_name(other) in ("unsqueeze", "stack"):
                if self._producer_name(x) == use == "transpose":  # as in `t[:, index]`
                    perm = self._producer[x].attributes["perm"]
                    return Context(Idiom.SUBSCRIPT, [dim % len(perm) for dim in perm].index(0))
                return Context(Idiom.SUBSCRIPT)
        return Context()

    def _gradient_idiom(self, op: Op) -> Idiom | None:
        if op.name == "mean_grad" and op.operands["x"] in self._outputs:
            return Idiom.STAND_IN_LOSS
        if op.name == "meshgrid_grad" and "full_like" in map(self._producer_name, _ports(op)):
            return Idiom.ZERO_GRADIENT
        return None

    def _is_transposed_product(self, value: Value) -> bool:
        if self._producer_name(value) != "matmul":
            return False
        attributes = self._producer[value].attributes
        return bool(attributes["transpose_x"] or attributes["transpose_y"])

    def _producer_name(self, value: Value) -> str | None:
        return self._producer[value].name if value in self._producer else None

    def _has_tensor_argument(self, op: Op) -> bool:
        """A list of sizes does not count, because Python reads its items itself."""
        return any(
            value not in self._plain
            and not (name == "shape" and self._producer_name(value) == "stack")
            for name in quirk_of(op.name).numbers
            for value in values_in(op.operands.get(name))
        )

    def _is_zeros(self, value: Value) -> bool:
        if self._producer_name(value) in ("add", "cast"):
            return all(map(self._is_zeros, all_values(self._producer[value].operands)))
        if self._producer_name(value) == "full_like":
            value = all_values(self._producer[value].operands)[1]
        return bool(value.constant == 0)


def _ports(op: Op) -> list[Value]:
    return all_values(op.operands) + all_values(op.results)


def _splits_heads(op: Op) -> bool:
    before, after = all_values(op.operands)[0].shape, all_values(op.results)[0].shape
    return len(before) in (2, 3) and len(after) == 4 and before[-1] == after[2] * after[3]


def _indices_with_gradients(graph: Graph) -> set[Value]:
    """Return the integers that are cast to a float, and depend on a trained parameter.

    Dynamic mode runs the backward pass through them, although their gradient is zero.
    """
    trained, found = set(graph.gradients), set()
    for op in graph.ops:
        if not op.backward and not trained.isdisjoint(operands := all_values(op.operands)):
            trained.update(results := all_values(op.results))
            if op.name == "cast" and results[0].is_floating and not operands[0].is_floating:
                found.add(operands[0])
    return found
