"""What all plans of a graph share: its steps, which steps are alike, and values' lifetimes."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from paddle_spmd._graph import RESHARD, Graph, Op, Value, all_values, forward_op_of, values_in
from paddle_spmd._planning.costs import reads_data
from paddle_spmd._prediction.context import Context, ContextFinder, Idiom
from paddle_spmd._prediction.execution import named_values
from paddle_spmd._prediction.predictor import OPTIMIZER_OP, reads


class StepKind(NamedTuple):
    """A class of ops that behave alike, such as the same op in every block."""

    example: Op
    forward: int | None
    """For gradient ops, the kind of the ops that they differentiate."""
    context: Context


class GraphStep(NamedTuple):
    """One op of a graph, or one optimizer update. `kind` indexes `GraphAnalysis.kinds`."""

    op: Op
    kind: int
    reads: list[Value]
    results: list[Value]

    @property
    def phase(self) -> str:
        if self.op.name == OPTIMIZER_OP:
            return "optimizer"
        return "backward" if self.op.backward else "forward"


class GraphAnalysis:
    """The facts about a graph that depend on neither the mesh nor the shardings."""

    def __init__(self, graph: Graph) -> None:
        updates = [
            Op(OPTIMIZER_OP, {"param": value, "grad": gradient}, {}, {}, value.layer, backward=True)
            for value, gradient in graph.gradients.items()
        ]
        self.kinds: list[StepKind] = []
        self.steps = list(self._steps(graph, [*graph.ops, *updates]))
        self.derived = set(graph.sources.values())
        """The values that depend on a source. In dynamic mode, the others are plain tensors."""
        self.distributed_kinds: set[int] = set()
        for step in self.steps:
            if self.is_distributed(step):
                self.derived.update(step.results)
                self.distributed_kinds.add(step.kind)
        self.lifetimes = self._lifetimes(graph)
        """For each activation, the first and the last step during which it takes memory."""
        self.persistent = [
            v for v in dict.fromkeys(graph.sources.values()) if v not in self.lifetimes
        ]
        """The parameters and buffers."""

    def is_distributed(self, step: GraphStep) -> bool:
        idiom = self.kinds[step.kind].context.idiom
        is_always = idiom is Idiom.TENSOR_ARGUMENT or step.op.name == RESHARD
        return is_always or not self.derived.isdisjoint(step.reads)

    def _steps(self, graph: Graph, ops: Sequence[Op]) -> Iterator[GraphStep]:
        neighbours = ContextFinder(graph, ops)
        numbers: dict[Hashable, int] = {}
        kind_of: dict[Op, int] = {}
        for op in ops:
            results = all_values(op.results)
            forward = kind_of[source] if (source := forward_op_of(op)) else None
            context = neighbours.context(op)
            key = _signature(op), forward, context
            kind_of[op] = kind = numbers.setdefault(key, len(numbers))
            if kind == len(self.kinds):
                self.kinds.append(StepKind(op, forward, context))
            yield GraphStep(op, kind, reads(op), results)

    def _lifetimes(self, graph: Graph) -> dict[Value, tuple[int, int]]:
        first = {graph.sources[name]: 0 for name in graph.inputs}
        first |= {value: index for index, step in enumerate(self.steps) for value in step.results}
        last = dict(first)
        for index, step in enumerate(self.steps):
            for name, value in named_values(step.op.operands):
                if reads_data(step.op.name, name):
                    last[value] = index
        last |= dict.fromkeys(graph.outputs, max(len(self.steps) - 1, 0))
        kept = set(graph.gradients.values())  # gradients are counted with their parameters
        return {value: (first[value], last[value]) for value in first if value not in kept}


_ANALYSES: WeakKeyDictionary[Graph, GraphAnalysis] = WeakKeyDictionary()


def analysis_of(graph: Graph) -> GraphAnalysis:
    """Return the graph's analysis, which is computed once and cached."""
    if graph not in _ANALYSES:
        _ANALYSES[graph] = GraphAnalysis(graph)
    return _ANALYSES[graph]


def _signature(op: Op) -> Hashable:
    tensors = [
        (name, [(v.shape, v.dtype, v.constant) for v in values_in(item)], isinstance(item, tuple))
        for named in (op.operands, op.results)
        for name, item in named.items()
    ]
    return op.name, op.backward, repr((tensors, op.attributes))
