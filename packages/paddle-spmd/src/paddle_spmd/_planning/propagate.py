"""Carries shardings through a graph as Paddle will, and adds up what that costs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate
from math import fsum

from paddle_spmd._graph import Graph, Value, all_values
from paddle_spmd._planning.annotations import Annotations, resolve_annotations, resolve_mesh
from paddle_spmd._planning.assumptions import assumptions_of
from paddle_spmd._planning.check import graphs_that_may_run
from paddle_spmd._planning.cluster import Cluster, as_cluster, exposed_seconds
from paddle_spmd._planning.completion import complete_shardings
from paddle_spmd._planning.costs import cost_of, local_bytes
from paddle_spmd._planning.plan import Plan
from paddle_spmd._planning.results import Collective, Memory
from paddle_spmd._planning.schedule import Schedule
from paddle_spmd._prediction.context import Idiom
from paddle_spmd._prediction.execution import OpExecution
from paddle_spmd._sharding import Mesh, Shape, Sharding


def propagate(
    graph: Graph,
    mesh: Mesh | None = None,
    shardings: Annotations | None = None,
    *,
    cluster: Cluster | str = "default",
    complete: bool = False,
    dynamic: bool = False,
) -> Plan:
    """Predict what Paddle will do with some shardings: its collectives, time and memory.

    The prediction follows Paddle op by op, even where Paddle is wrong. Call `check` to find those
    places.

    Args:
        graph: A graph from `trace`.
        mesh: The devices. By default, the mesh of the model's own placements.
        shardings: Specs such as `("dp", None)`, keyed by an input's name or by a glob over the
            names of parameters and buffers. A later key overrides an earlier one. Other tensors
            have the model's own placements, or else start replicated.
        cluster: The hardware, or the name of a `Cluster.preset`.
        complete: Also shard the weights that no key matches, to suit those that one does.
        dynamic: Predict Paddle's dynamic mode, and not a program compiled by `to_static`.

    Returns:
        The plan.

    Raises:
        ValueError: A key matches nothing, a spec does not fit its tensor or the mesh, the cluster
            is unknown or does not fit the mesh, or a tensor whose size depends on the data would
            have to be resharded.

    Example:
        ```python
        import paddle
        from paddle import nn
        from paddle_spmd import Mesh, propagate, trace

        mlp = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16))
        graph = trace(mlp, [paddle.static.InputSpec([8, 16], "float32", "x")])
        plan = propagate(graph, Mesh(mp=4), {"0.weight": (None, "mp"), "2.weight": ("mp", None)})
        (collective,) = plan.collectives
        print(collective.kind, collective.layer, collective.bytes)  # all_reduce 2 512
        ```
    """
    mesh = resolve_mesh(graph, mesh)
    hardware = resolve_cluster(cluster, mesh)
    schedule = Schedule(graphs_that_may_run(graph, hardware)[0], mesh)
    sources = resolve_annotations(schedule.graph, mesh, {} if shardings is None else shardings)
    if complete:
        sources = complete_shardings(schedule, sources, dynamic=dynamic)
    return Evaluation(schedule, sources, hardware, dynamic=dynamic).plan(graph, mesh)


def resolve_cluster(cluster: Cluster | str, mesh: Mesh) -> Cluster:
    cluster = as_cluster(cluster)
    cluster.check(mesh)
    return cluster


class Evaluation:
    """How every step runs, and what it costs, for one choice of the sources' shardings."""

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
        counts = Counter(map(id, self.costs))
        counted = [(cost, counts.pop(id(cost))) for cost in self.costs if id(cost) in counts]
        self.compute_seconds = fsum(count * cost.compute_seconds for cost, count in counted)
        self.overlapped_seconds = fsum(n * cost.overlapped_seconds for cost, n in counted)
        blocking = fsum(count * cost.blocking_seconds for cost, count in counted)
        unhidden = exposed_seconds(cluster, self.overlapped_seconds, self.compute_seconds)
        self._exposed_share = unhidden / (self.overlapped_seconds or 1)
        self.exposed_seconds = blocking + unhidden
        """The time of the collectives that computation does not hide."""

    def sharding_of(self, value: Value) -> Sharding:
        return self._shardings.get(value) or Sharding.replicated(len(value.shape))

    def plan(self, traced: Graph, mesh: Mesh) -> Plan:
        """`traced` is the graph that `trace` gave, of which this may be the variant for CPUs."""
        schedule, graph = self.schedule, self.schedule.graph
        predictors = [schedule.predictors[kind] for kind in schedule.analysis.distributed_kinds]
        unknown_ops = {p.op.name for p in predictors if p.is_unknown(dynamic=self.dynamic)}
        _, memory = self.peak_memory()
        collectives = list(self._collectives())
        shardings = {
            name: self._sources.get(value, self.sharding_of(value)).spec
            for name, value in graph.sources.items()
        }
        return Plan(
            mesh=mesh,
            collectives=collectives,
            outputs=list(map(self.sharding_of, graph.outputs)),
            unknown_ops=sorted(unknown_ops),
            shardings=shardings,
            seconds=self.compute_seconds + self.exposed_seconds,
            memory=memory,
            cluster=self.cluster,
            dynamic=self.dynamic,
            graph=traced,
            assumptions=tuple(assumptions_of(graph, mesh, shardings, self.cluster, collectives)),
        )

    def peak_memory(self) -> tuple[int, Memory]:
        """Return the step during which the most memory is in use, and what it is used for."""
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
        """Look up each step's own values, since steps that are alike share one execution."""
        reason_for = cache(_reason)
        alone = cache(partial(self.cluster.collective_seconds, mesh=self.schedule.mesh))
        for step, execution, cost in zip(
            self.schedule.steps, self.executions, self.costs, strict=True
        ):
            for kind, axis, size, seconds, position, overlaps in cost.transfers:
                value = [*all_values(step.op.operands), *step.results][position]
                if -1 in value.shape:
                    raise ValueError(
                        f"in layer {step.op.layer!r}, {execution.op.name} needs "
                        f"{execution.ports[position].name} resharded, and its size depends on the "
                        "data. Leave that part of the model replicated."
                    )
                layer = value.layer if "reduce" in kind else step.op.layer
                reason = reason_for(execution, position)
                yield Collective(
                    kind=kind,
                    axis=axis,
                    bytes=size,
                    layer=layer,
                    reason=reason,
                    phase=step.phase,
                    seconds=alone(kind, axis, size),
                    exposed_seconds=seconds * self._exposed_share if overlaps else seconds,
                )


def _reason(execution: OpExecution, position: int) -> str:
    name, port = execution.op.name, execution.ports[position]
    if position >= len(execution.operands):
        return f"{name} gives {port.name} as {port.before}, and its tensor is {port.after}"
    if execution.context.idiom is Idiom.HEADS and port.before.dims[-1] != port.after.dims[-1]:
        heads, ranks = execution["out"].value.shape[2], execution.mesh.devices(port.before.dims[-1])
        return f"reshape cannot split {port.before} into {heads} heads on {ranks} ranks"
    subject = name if execution.has_rule else f"{name} has no rule, so it"
    return f"{subject} needs {port.name} as {port.after}, not {port.before}"
