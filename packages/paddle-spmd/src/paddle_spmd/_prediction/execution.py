"""One op as Paddle runs it on some shardings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from paddle_spmd._graph import Op, Operand, Value, values_in
from paddle_spmd._prediction.collectives import ReshardCollective, collectives
from paddle_spmd._prediction.context import Context, Idiom
from paddle_spmd._sharding import Mesh, Reduction, Sharding


class Port(NamedTuple):
    """One operand or result of an op, with its sharding before and after any reshard."""

    name: str
    value: Value
    before: Sharding
    """An operand as it arrives, or a result as it is computed."""
    after: Sharding
    """An operand as the kernel needs it, or a result as it is passed on."""

    @property
    def kinds(self) -> set[Reduction]:
        """The reductions that are pending before the reshard."""
        return {kind for _, kind in self.before.partial}


@dataclass(frozen=True, eq=False)
class OpExecution:
    """How Paddle runs one op. Indexing it by a name returns that operand or result."""

    op: Op
    mesh: Mesh
    dynamic: bool
    operands: Sequence[Port]
    """The operands in order, with an entry for each tensor of a list."""
    results: Sequence[Port]
    has_rule: bool
    has_axis_conflict: bool
    """Whether two operands shard one factor by different mesh axes, so that the rule raises."""
    forward: "OpExecution | None"
    """For a gradient op, the op that it differentiates."""
    context: Context

    @property
    def ports(self) -> list[Port]:
        return [*self.operands, *self.results]

    def __getitem__(self, name: str) -> Port:
        return self.all(name)[0]

    def all(self, name: str) -> list[Port]:
        return [port for port in self.ports if port.name == name]

    def is_idiom(self, idiom: Idiom) -> bool:
        return self.dynamic and self.context.idiom is idiom

    def attribute_value(self, name: str) -> Any:
        return attribute_value(self.op, name)

    @cached_property
    def collectives(self) -> list[tuple[Port, ReshardCollective]]:
        return [
            (port, move)
            for port in self.ports
            if port.before != port.after
            for move in collectives(port.before, port.after, self.mesh, dynamic=self.dynamic)
        ]


def named_values(named: Mapping[str, Operand]) -> Iterator[tuple[str, Value]]:
    return ((name, value) for name, item in named.items() for value in values_in(item))


def attribute_value(op: Op, name: str) -> Any:
    """Return an attribute, or a constant operand's value. None if it is computed at run time."""
    if name not in op.operands:
        return op.attributes.get(name)
    item = op.operands[name]
    if isinstance(item, tuple):
        return None if any(v.constant is None for v in item) else [v.constant for v in item]
    return item and item.constant
