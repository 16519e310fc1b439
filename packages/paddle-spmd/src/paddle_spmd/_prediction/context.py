"""What an op's neighbours reveal about how Paddle runs it.

Dynamic mode runs some Python expressions with other kernels than the ops that they trace to. These
idioms are recognized by their pattern of ops, so the same ops written out by hand match too.
"""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from paddle_spmd._graph import Op, Value, all_values, values_in

_ARGUMENTS = {
    "clip": ("min", "max"),
    "dropout": ("p",),
    "expand": ("shape",),
    "full_with_tensor": ("value", "shape"),
    "reshape": ("shape",),
    "scale": ("scale",),
    "slice": ("starts", "ends"),
    "strided_slice": ("starts", "ends"),
    "topk": ("k",),
}
"""The operands that an eager kernel takes as plain numbers."""


class Idiom(Enum):
    """A Python expression that dynamic mode runs in its own way."""

    SUBSCRIPT = auto()
    """`t[index]`, read or assigned to."""
    BROADCAST = auto()
    """An operand that `where` expands."""
    TENSOR_ARGUMENT = auto()
    """A distributed tensor in the place of a number or a shape."""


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

    def __init__(self, ops: Sequence[Op], weights: Iterable[Value]) -> None:
        self._producer = {value: op for op in ops for value in all_values(op.results)}
        self._first_use = {v: op.name for op in reversed(ops) for v in all_values(op.operands)}
        self._plain: set[Value] = set()
        """The values that dynamic mode has as numbers, or as tensors that are not distributed."""
        for op in ops:
            if self._has_plain_results(op):
                self._plain.update(all_values(op.results))
        self._weights = set(weights)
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
                unread=tuple([position for position, v in results if v not in self._first_use])
            )
        if op.name in _ARGUMENTS and self._has_tensor_argument(op):
            return Context(Idiom.TENSOR_ARGUMENT)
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

    def _producer_name(self, value: Value) -> str | None:
        return self._producer[value].name if value in self._producer else None

    def _has_tensor_argument(self, op: Op) -> bool:
        """A list of sizes does not count, because Python reads its items itself."""
        return any(
            value not in self._plain
            and not (name == "shape" and self._producer_name(value) == "stack")
            for name in _ARGUMENTS[op.name]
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
