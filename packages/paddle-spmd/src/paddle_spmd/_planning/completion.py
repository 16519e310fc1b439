"""Shards the weights that have no annotation, to suit those that have."""

from collections.abc import Iterator, Mapping

from paddle_spmd._graph import Value, all_values
from paddle_spmd._inference.description import Description
from paddle_spmd._inference.merges import outermost
from paddle_spmd._inference.operation import Operation
from paddle_spmd._inference.policy import Policy
from paddle_spmd._planning.schedule import Schedule
from paddle_spmd._prediction.quirks import has_rule
from paddle_spmd._sharding import Axes, Mesh, Sharding

_SPREAD_POLICY = Policy(outermost, stacks=True)


def complete_shardings(
    schedule: Schedule, given: Mapping[Value, Sharding], *, dynamic: bool
) -> dict[Value, Sharding]:
    """Spread the given shardings along shared factors, sweeping forward and backward in turn.

    A sweep only ever adds mesh axes, so the loop ends.
    """
    graph, mesh, known = schedule.graph, schedule.mesh, dict(given)
    free_values = schedule.analysis.derived - {
        *given,
        *(graph.sources[name] for name in graph.inputs),
    }
    links, changed = list(_links(schedule, dynamic)), True
    while changed:
        changed = False
        for operation, values in *links, *reversed(links):
            current = [
                known.get(value) or Sharding.replicated(len(value.shape)) for value in values
            ]
            if not any(sharding.axes for sharding in current):
                continue
            proposed = _SPREAD_POLICY.forward(operation, mesh, current).inputs
            for value, new in zip(values, proposed, strict=True):
                old = known.get(value) or Sharding.replicated(len(value.shape))
                dims = tuple(
                    own or (offered if _fits(offered, size, old, mesh) else ())
                    for own, offered, size in zip(old.dims, new.dims, value.shape, strict=True)
                )
                if dims != old.dims and value in free_values:
                    known[value], changed = Sharding(dims), True
    return {value: known[value] for value in graph.sources.values() if value in known}


def _links(schedule: Schedule, dynamic: bool) -> Iterator[tuple[Operation, list[Value]]]:
    """Yield each forward op, described as though its results were inputs too."""
    for step in schedule.steps:
        described = schedule.predictors[step.kind].described
        if step.op.backward or not described or not has_rule(step.op, dynamic=dynamic):
            continue
        op, operands = described[0].description, iter(all_values(step.op.operands))
        slots = [slot and next(operands) for slot in described[1]]
        pairs = zip([*op.inputs, *op.outputs], [*slots, *step.results], strict=False)
        fitting = [
            (dims, value) for dims, value in pairs if value and len(dims) == len(value.shape)
        ]
        inputs, values = [dims for dims, _ in fitting], [value for _, value in fitting]
        both = Description(inputs, [], whole=op.whole, even=op.even, shunned=op.shunned)
        yield Operation(both, [value.shape for value in values]), values


def _fits(axes: Axes, size: int, sharding: Sharding, mesh: Mesh) -> bool:
    return size % mesh.devices(axes) == 0 and set(axes).isdisjoint(sharding.axes)
