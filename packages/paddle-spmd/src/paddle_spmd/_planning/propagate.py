"""Carries shardings through a graph as Paddle will, and adds up what that costs."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from math import fsum

from paddle_spmd._graph import Graph, Value, all_values
from paddle_spmd._planning.annotations import Annotations, annotate
from paddle_spmd._planning.cluster import Cluster
from paddle_spmd._planning.completion import completed
from paddle_spmd._planning.costs import cost_of, local_bytes
from paddle_spmd._planning.plan import Collective, Memory, Plan
from paddle_spmd._planning.schedule import Schedule
from paddle_spmd._prediction.execution import Site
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
    sources = annotate(graph, mesh, shardings)
    if complete:
        sources = completed(schedule, sources, dynamic=dynamic)
    return Evaluation(schedule, sources, cluster_for(cluster, mesh), dynamic=dynamic).plan(mesh)


def cluster_for(cluster: Cluster | str, mesh: Mesh) -> Cluster:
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
        self.sites, self._held = schedule.run(sources, dynamic=dynamic)
        self.costs = list(map(cache(lambda site: cost_of(site, cluster)), self.sites))

    def sharding_of(self, value: Value) -> Sharding:
        return self._held.get(value) or Sharding.replicated(len(value.shape))

    def plan(self, mesh: Mesh) -> Plan:
        schedule, graph = self.schedule, self.schedule.graph
        behaviours = [schedule.behaviours[kind] for kind in schedule.outline.distributed_kinds]
        return Plan(
            mesh,
            list(self._collectives()),
            list(map(self.sharding_of, graph.outputs)),
            sorted({b.op.name for b in behaviours if b.is_unknown(dynamic=self.dynamic)}),
            {
                name: self._sources.get(v, self.sharding_of(v)).spec
                for name, v in graph.sources.items()
            },
            fsum(cost.seconds for cost in self.costs),
            self.fullest()[1],
            self.cluster,
            self.dynamic,
            graph,
        )

    def fullest(self) -> tuple[int, Memory]:
        """The step during which the most memory is in use, and what it is used for."""
        schedule = self.schedule
        changes = [0] * (len(schedule.steps) + 2)
        sizes: dict[tuple[Shape, int, Sharding], int] = {}
        for value, (first, last) in schedule.outline.lives.items():
            key = value.shape, value.itemsize, self.sharding_of(value)
            if (size := sizes.get(key)) is None:
                size = sizes[key] = local_bytes(value, key[2], schedule.mesh)
            changes[first] += size
            changes[last + 1] -= size
        copies: Sequence[int] = [cost.copies for cost in self.costs] or [0]
        live = [size + more for size, more in zip(accumulate(changes), copies, strict=False)]
        resident = [
            schedule.resident_bytes(v, self.sharding_of(v)) for v in schedule.outline.residents
        ]
        weights, gradients, optimizer = map(sum, zip((0, 0, 0), *resident, strict=True))
        return live.index(max(live)), Memory(weights, gradients, optimizer, max(live))

    def _collectives(self) -> Iterator[Collective]:
        """A site is shared by the steps that are alike, so its ports have one step's values."""
        reason_for = cache(_reason)
        for step, site, cost in zip(self.schedule.steps, self.sites, self.costs, strict=True):
            for kind, axis, size, seconds, position in cost.transfers:
                value = [*all_values(step.op.operands), *step.results][position]
                if -1 in value.shape:
                    raise ValueError(
                        f"in layer {step.op.layer!r}, {site.op.name} needs "
                        f"{site.ports[position].name} resharded, and its size depends on the data. "
                        "Leave that part of the model replicated."
                    )
                layer = value.layer if "reduce" in kind else step.op.layer
                reason = reason_for(site, position)
                yield Collective(kind, axis, size, layer, reason, step.phase, seconds)


def _reason(site: Site, position: int) -> str:
    name, port = site.op.name, site.ports[position]
    if position >= len(site.operands):
        return f"{name} gives {port.name} as {port.before}, and its tensor is {port.after}"
    subject = name if site.has_rule else f"{name} has no rule, so it"
    return f"{subject} needs {port.name} as {port.after}, not {port.before}"
