"""Carries shardings through a graph as Paddle will, and adds up what that costs."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from math import fsum

from paddle_spmd._graph import Graph, Value, all_values
from paddle_spmd._planning.annotations import Annotations, resolve_annotations
from paddle_spmd._planning.cluster import Cluster
from paddle_spmd._planning.completion import complete_shardings
from paddle_spmd._planning.costs import cost_of, local_bytes
from paddle_spmd._planning.plan import Collective, Memory, Plan
from paddle_spmd._planning.schedule import Schedule
from paddle_spmd._prediction.execution import OpExecution
from paddle_spmd._sharding import Mesh, Shape, Sharding


def propagate(
    graph: Graph,
    mesh: Mesh,
    shardings: Annotations,
    *,
    cluster: Cluster | str = "default",
    complete: bool = False,
    dynamic: bool = False,
) -> Plan:
    """Predict what Paddle will do with these shardings, op by op, even where it is wrong.

    Args:
        graph: From `trace`.
        mesh: The devices.
        shardings: From an input's name, or a glob over parameter names, to a spec such as
            `("dp", None)`. A later key overrides an earlier one. All else starts replicated.
        cluster: The hardware, or a preset's name.
        complete: Also shard the weights that have no key, to suit those that have.
        dynamic: Predict Paddle's dynamic mode, and not a program compiled by `to_static`.

    Raises:
        ValueError: A key matches nothing, or its spec does not fit the tensor or the mesh.
    """
    schedule = Schedule(graph, mesh)
    sources = resolve_annotations(graph, mesh, shardings)
    if complete:
        sources = complete_shardings(schedule, sources, dynamic=dynamic)
    return Evaluation(schedule, sources, resolve_cluster(cluster, mesh), dynamic=dynamic).plan(mesh)


def resolve_cluster(cluster: Cluster | str, mesh: Mesh) -> Cluster:
    cluster = cluster if isinstance(cluster, Cluster) else Cluster.preset(str(cluster))
    cluster.check(mesh)
    return cluster


class Evaluation:
    def __init__(
        self,
        schedule: Schedule,
        sources: Mapping[Value, Sharding],
        cluster: Cluster,
        *,
        dynamic: bool,
    ) -> None:
        self.schedule, self.cluster, self.dynamic = schedule, cluster, dynamic
        self._sources = sources
        self.executions, self._shardings = schedule.run(sources, dynamic=dynamic)
        self.costs = list(
            map(cache(lambda execution: cost_of(execution, cluster)), self.executions)
        )

    def sharding_of(self, value: Value) -> Sharding:
        return self._shardings.get(value) or Sharding.replicated(len(value.shape))

    def plan(self, mesh: Mesh) -> Plan:
        schedule, graph = self.schedule, self.schedule.graph
        predictors = [schedule.predictors[kind] for kind in schedule.analysis.distributed_kinds]
        return Plan(
            mesh,
            list(self._collectives()),
            list(map(self.sharding_of, graph.outputs)),
            sorted({b.op.name for b in predictors if b.is_unknown(dynamic=self.dynamic)}),
            {
                name: self._sources.get(v, self.sharding_of(v)).spec
                for name, v in graph.sources.items()
            },
            fsum(cost.seconds for cost in self.costs),
            self.peak_memory()[1],
            self.cluster,
            self.dynamic,
            graph,
        )

    def peak_memory(self) -> tuple[int, Memory]:
        """The step during which the most memory is in use, and what it is used for."""
        schedule = self.schedule
        changes = [0] * (len(schedule.steps) + 2)
        sizes: dict[tuple[Shape, int, Sharding], int] = {}
        for value, (first, last) in schedule.analysis.lifetimes.items():
            key = value.shape, value.itemsize, self.sharding_of(value)
            if (size := sizes.get(key)) is None:
                size = sizes[key] = local_bytes(value, key[2], schedule.mesh)
            changes[first] += size
            changes[last + 1] -= size
        copies: Sequence[int] = [cost.copies for cost in self.costs] or [0]
        live = [size + more for size, more in zip(accumulate(changes), copies, strict=False)]
        persistent = [
            schedule.persistent_bytes(v, self.sharding_of(v)) for v in schedule.analysis.persistent
        ]
        weights, gradients, optimizer = map(sum, zip((0, 0, 0), *persistent, strict=True))
        return live.index(max(live)), Memory(weights, gradients, optimizer, max(live))

    def _collectives(self) -> Iterator[Collective]:
        """A site is shared by the steps that are alike, so its ports have one step's values."""
        reason_for = cache(_reason)
        for step, execution, cost in zip(
            self.schedule.steps, self.executions, self.costs, strict=True
        ):
            for kind, axis, size, seconds, position in cost.transfers:
                value = [*all_values(step.op.operands), *step.results][position]
                if -1 in value.shape:
                    raise ValueError(
                        f"in layer {step.op.layer!r}, {execution.op.name} needs "
                        f"{execution.ports[position].name} resharded, and its size depends on the "
                        "data. Leave that part of the model replicated."
                    )
                layer = value.layer if "reduce" in kind else step.op.layer
                reason = reason_for(execution, position)
                yield Collective(kind, axis, size, layer, reason, step.phase, seconds)


def _reason(execution: OpExecution, position: int) -> str:
    name, port = execution.op.name, execution.ports[position]
    if position >= len(execution.operands):
        return f"{name} gives {port.name} as {port.before}, and its tensor is {port.after}"
    subject = name if execution.has_rule else f"{name} has no rule, so it"
    return f"{subject} needs {port.name} as {port.after}, not {port.before}"
