"""Predicts how Paddle runs one op, for any shardings of its operands."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from paddle_spmd._graph import Op, Value, all_values, differentiated, values_in
from paddle_spmd._inference.operation import Operation, Strategy
from paddle_spmd._inference.policy import Policy, conflict
from paddle_spmd._prediction import quirks
from paddle_spmd._prediction.context import Context
from paddle_spmd._prediction.coverage import has_rule
from paddle_spmd._prediction.execution import Port, Site, named_values, setting
from paddle_spmd._prediction.gradients import Gradient
from paddle_spmd._rules import RULES
from paddle_spmd._sharding import Mesh, Sharding

UPDATE = "adamw"
"""The op that a training step ends with, once for each parameter."""

_ABSENT = Sharding(())


class Behaviour:
    """Shared by all the ops of a graph that are alike, and so remembers its answers."""

    def __init__(self, op: Op, mesh: Mesh, forward: "Behaviour | None", context: Context) -> None:
        self.op, self.mesh, self.forward, self.context = op, mesh, forward, context
        self._operands = list(named_values(op.operands))
        self._results = list(named_values(op.results))
        self._sites: dict[tuple[bool, tuple[Sharding, ...]], Site] = {}

    def is_unknown(self, *, dynamic: bool) -> bool:
        """Paddle has a rule, or may have, and there is no description to predict it by."""
        described = self._gradient if self.forward else self.described
        return has_rule(self.op, dynamic=dynamic) and not described and self.op.name != UPDATE

    def site(self, read: tuple[Sharding, ...], *, dynamic: bool) -> Site:
        """`read` has the sharding of each value that `reads` gives."""
        if (site := self._sites.get((dynamic, read))) is None:
            site = self._sites[dynamic, read] = self._predict(read, dynamic)
        return site

    def _predict(self, read: tuple[Sharding, ...], dynamic: bool) -> Site:
        count = len(self._operands)
        have = read[:count]
        forward = self.forward.site(read[count:], dynamic=dynamic) if self.forward else None
        ruled = has_rule(self.op, dynamic=dynamic)
        found, disputed = Strategy((), ()), False
        if self.op.name == UPDATE:
            found, ruled = Strategy((have[0], have[0]), ()), True
        elif ruled and forward and self._gradient:
            found = self._gradient.infer(forward, have)
        elif ruled and not forward and self.described:
            found, disputed = self._infer(*self.described, have, dynamic)
        else:
            ruled = False
        if not dynamic:
            found = quirks.compiled(found)
        operands = [
            Port(name, value, before, _fitted(found.inputs, index, value))
            for index, ((name, value), before) in enumerate(zip(self._operands, have, strict=True))
        ]
        results: list[Port] = []
        for index, (name, value) in enumerate(self._results):
            computed = handed = _fitted(found.outputs, index, value)
            # A gradient that does not lie as its tensor does is resharded at once.
            if forward and (owners := forward.all(name.removesuffix("_grad"))):
                owner = owners[sum(port.name == name for port in results)].before
                if computed.dims != owner.dims and index not in self.context.unread:
                    handed = Sharding(owner.dims)
            elif name.endswith("_out"):  # such as a running mean, which is written back
                written = (port.before for port in operands if f"{port.name}_out" == name)
                handed = next(written, computed)
            results.append(Port(name, value, computed, handed))
        return Site(
            self.op,
            self.mesh,
            dynamic,
            operands,
            results,
            ruled,
            disputed,
            forward,
            self.context,
        )

    def _infer(
        self,
        operation: Operation,
        slots: Sequence[Value | None],
        have: Sequence[Sharding],
        dynamic: bool,
    ) -> tuple[Strategy, bool]:
        rest = iter(have)
        given = [next(rest) if value else _ABSENT for value in slots]
        policy = quirks.policy_of(self.op, dynamic=dynamic)
        found = policy.forward(operation, self.mesh, given)
        needs, gives = quirks.amended(self.op, operation, self.mesh, given, found)
        written = [v for item in self.op.results.values() for v in values_in(item) or [None]]
        strategy = Strategy(
            tuple(need for need, value in zip(needs, slots, strict=True) if value),
            tuple(give for give, value in zip(gives, written, strict=False) if value),
        )
        wishes = policy.wishes(operation, self.mesh, operation.description.inputs, given)
        return strategy, policy.merge is Policy().merge and conflict(wishes)

    @cached_property
    def described(self) -> tuple[Operation, list[Value | None]] | None:
        """What Paddle's rule takes the op to be, and the value in each of its inputs."""
        op = self.op
        if (rule := RULES.get(op.name)) is None:
            return None
        tensors = list(op.operands.values())[: len(rule.tensors)]
        names = [name for name in rule.attributes if name in op.attributes or name in op.operands]
        settings = {name: setting(op, name) for name in names}
        shapes = [
            [value.shape for value in item]
            if isinstance(item, tuple)
            else item.shape
            if item
            else ()
            for item in tensors
        ]
        if (
            op.name in ("reshape", "expand")
            and min(sizes := self._results[0][1].shape, default=1) > 0
        ):
            settings["shape"] = sizes  # also where it was computed
        try:
            operation = rule.bind(shapes, **_needed(op, settings))
        except ValueError:  # an attribute is computed at run time
            return None
        slots = [value for item in tensors for value in values_in(item) or [None]]
        return quirks.believed(op, operation), slots

    @cached_property
    def _gradient(self) -> Gradient | None:
        if self.forward is None or self.forward.described is None:
            return None
        return Gradient(self.op, self.forward.op, *self.forward.described)


def _needed(op: Op, settings: Mapping[str, object]) -> Mapping[str, object]:
    if settings.get("axis", 0) is None:  # for a reduction, None would mean all
        raise ValueError(f"{op.name}'s axis is not known")
    return settings


def _fitted(shardings: Sequence[Sharding], index: int, value: Value) -> Sharding:
    """What the description does not cover, such as a workspace, is replicated."""
    ndim = len(value.shape)
    if index < len(shardings) and len(shardings[index].dims) == ndim:
        return shardings[index]
    partial = shardings[index].partial if index < len(shardings) else frozenset()
    return Sharding(((),) * ndim, partial)


def reads(op: Op) -> list[Value]:
    """The values whose shardings decide how the op runs."""
    forward = differentiated(op)
    return all_values(op.operands) + (all_values(forward.operands) if forward else [])
