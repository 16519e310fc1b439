"""A graph on a mesh, with a predictor for each kind of step."""

from collections.abc import Mapping

from paddle_spmd._graph import Graph, Value
from paddle_spmd._planning.costs import local_bytes, optimizer_bytes
from paddle_spmd._planning.graph_analysis import analysis_of
from paddle_spmd._prediction.execution import OpExecution
from paddle_spmd._prediction.predictor import OpPredictor
from paddle_spmd._prediction.quirks import runtime_source_sharding
from paddle_spmd._sharding import Mesh, Sharding


class Schedule:
    """Runs a graph's steps symbolically, for any shardings of its sources."""

    def __init__(self, graph: Graph, mesh: Mesh) -> None:
        self.graph, self.analysis = graph, analysis_of(graph)
        self.steps = self.analysis.steps
        self.mesh = Mesh(**{axis: size for axis, size in mesh.items() if size > 1})
        """The mesh without its axes of size 1, which shard nothing. `apply` omits them too."""
        self.predictors: list[OpPredictor] = []
        """The predictor for each kind of step."""
        for example, forward, context in self.analysis.kinds:
            source = None if forward is None else self.predictors[forward]
            self.predictors.append(OpPredictor(example, self.mesh, source, context))

    def run(
        self, sources: Mapping[Value, Sharding], *, dynamic: bool
    ) -> tuple[list[OpExecution], dict[Value, Sharding]]:
        """Return each step's execution and each value's sharding. Other sources are replicated."""
        shardings = {
            value: runtime_source_sharding(own, dynamic=dynamic) for value, own in sources.items()
        }
        executions = []
        for step in self.steps:
            read = tuple(
                [shardings.get(v) or Sharding.replicated(len(v.shape)) for v in step.reads]
            )
            executions.append(
                execution := self.predictors[step.kind].predict(read, dynamic=dynamic)
            )
            for value, port in zip(step.results, execution.results, strict=True):
                shardings[value] = port.after
        return executions, shardings

    def persistent_bytes(self, value: Value, sharding: Sharding) -> tuple[int, int, int]:
        """Return the bytes of a parameter or buffer, its gradient and its optimizer state."""
        own = local_bytes(value, sharding, self.mesh)
        if value not in self.graph.gradients:
            return own, 0, 0
        return own, own, optimizer_bytes(value, sharding, self.mesh)
