"""Finds the cheapest shardings of a graph's inputs and parameters.

Paddle's rules determine every other sharding, so a plan consists of just those, and can always be
applied. `tables` lists the alternatives, and `program` chooses among them by integer programming.
"""

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from numbers import Real

from paddle_spmd._graph import Graph, Value
from paddle_spmd._planning.annotations import Annotations, resolve_annotations, resolve_mesh
from paddle_spmd._planning.check import check, graphs_that_may_run
from paddle_spmd._planning.cluster import Cluster
from paddle_spmd._planning.plan import Plan
from paddle_spmd._planning.propagate import Evaluation, propagate, resolve_cluster
from paddle_spmd._planning.schedule import Schedule
from paddle_spmd._planning.search.clock import ADVICE, Clock
from paddle_spmd._planning.search.program import Program
from paddle_spmd._planning.search.tables import Tables, TooManyRowsError
from paddle_spmd._prediction.hazards import SLOW
from paddle_spmd._sharding import Mesh, Sharding

_WIDTHS = None, 300, 1200
"""The widths of the tables. A wider one is tried only if the one before has no safe plan."""
_PRUNED = (
    "The model can be sharded in too many ways to compare them all, so the search kept the most "
    "promising ones for each op. A better plan may exist."
)


class NoPlanError(ValueError):
    """`search` found that no hazard-free plan fits.

    Args:
        message: The explanation.
        least_memory_bytes: The smallest memory limit that some plan meets, or None if every plan
            has a hazard, or the time ran out. For a large model it is the smallest that was found.

    Attributes:
        least_memory_bytes: The argument of the same name.
    """

    def __init__(self, message: str, least_memory_bytes: int | None = None) -> None:
        super().__init__(message)
        self.least_memory_bytes = least_memory_bytes


def search(
    graph: Graph,
    mesh: Mesh | None = None,
    memory_bytes: float | None = None,
    *,
    pinned: Annotations | None = None,
    cluster: Cluster | str = "default",
    dynamic: bool = False,
    time_limit: float = 600,
    progress: Callable[[str], None] | None = None,
) -> Plan:
    """Find the hazard-free plan with the least modelled time. Repeated layers are sharded alike.

    If there are too many alternatives to compare them all, only the most promising are, and the
    plan's `assumptions` say so. Ctrl-C stops the search at once.

    Args:
        graph: A graph from `trace`.
        mesh: The devices. By default, the mesh of the model's own placements.
        memory_bytes: The most memory that a device may use. By default there is no limit.
        pinned: Shardings that must be kept, in the form that `propagate` takes. The model's own
            placements are kept too.
        cluster: The hardware, or the name of a `Cluster.preset`.
        dynamic: Minimize the time in Paddle's dynamic mode, and not in a compiled program.
        time_limit: The seconds for the whole search. If they run out, `search` warns and returns
            the best plan so far.
        progress: A function that is told each stage, and every few seconds that it goes on.

    Returns:
        The best plan.

    Raises:
        NoPlanError: No plan fits in the memory, or every plan has a hazard. Its
            `least_memory_bytes` is the least limit that would do.
        TimeoutError: No plan was found within the time limit.
        ValueError: An argument is invalid, as for `propagate`.

    Example:
        ```python
        import paddle
        from paddle_spmd import Mesh, search, trace

        graph = trace(paddle.nn.Linear(1024, 1024), [paddle.static.InputSpec([8, 1024])])
        plan = search(graph, Mesh(mp=4), memory_bytes=2 * 2**20)  # half of the weight's 4 MiB
        print(plan.shardings["weight"])  # (None, 'mp')
        ```
    """
    for name, number in ("memory_bytes", memory_bytes), ("time_limit", time_limit):
        if number is not None and not (isinstance(number, Real) and number >= 0):
            raise ValueError(f"{name} must be a number from 0 up, not {number!r}")
    clock, mesh = Clock(time_limit, progress), resolve_mesh(graph, mesh)
    hardware, pinned = resolve_cluster(cluster, mesh), pinned or {}
    unsearched = propagate(graph, mesh, pinned, cluster=hardware, dynamic=dynamic)
    hazards = check(unsearched)
    # A waste that the pins themselves cause cannot be avoided, and is no reason to find no plan.
    tolerated = {hazard.kind for hazard in hazards} & {SLOW}

    # A plan for the GPU's program may be unsafe in the CPU's. Then the CPU's is searched.
    for variant in graphs_that_may_run(graph, hardware):
        pins = resolve_annotations(variant, mesh, pinned)
        attempt = _Search(Schedule(variant, mesh), pins, hardware, clock, dynamic, tolerated)
        if (best := attempt.run(memory_bytes)) is None:
            continue
        shardings = {name: best[value] for name, value in variant.sources.items()}
        plan = propagate(graph, mesh, shardings, cluster=hardware, dynamic=dynamic)
        is_small = memory_bytes is None or plan.memory_bytes <= memory_bytes
        if is_small and all(hazard.kind in tolerated for hazard in check(plan)):
            notes = [_PRUNED] if attempt.is_pruned else []
            if attempt.program.ran_out_of_time:
                warning = f"solver ran out of time, so a better plan may exist. {ADVICE}"
                warnings.warn(f"the {warning}", stacklevel=2)
                notes.append(f"The {warning}")
            return replace(plan, assumptions=(*notes, *plan.assumptions))
    example = f" With only the pinned shardings, {hazards[0]}" if hazards else ""
    raise NoPlanError(f"every plan on {mesh} has a hazard.{example}")


class _Search:
    """The search of one program."""

    program: Program

    def __init__(
        self,
        schedule: Schedule,
        pins: Mapping[Value, Sharding],
        cluster: Cluster,
        clock: Clock,
        dynamic: bool,
        tolerated: Collection[str],
    ) -> None:
        self._schedule, self._pins, self._cluster = schedule, pins, cluster
        self._clock, self._dynamic, self._tolerated = clock, dynamic, tolerated
        self.is_pruned = False

    def run(self, limit: float | None) -> Mapping[Value, Sharding] | None:
        """Return the sources' best shardings, or None if every plan has a hazard."""
        for width in _WIDTHS:
            self._clock.begin("Listing the ways to run each op")
            try:
                tables = Tables(
                    *(self._schedule, self._pins, self._cluster, self._clock),
                    dynamic=self._dynamic,
                    width=width,
                    tolerated=self._tolerated,
                )
            except TooManyRowsError:
                continue
            self.is_pruned = not tables.is_complete
            self._clock.begin("Choosing the fastest plan")
            self.program = Program(tables, self._clock)
            self.program.bound_memory_at(self._evaluate(self._pins).peak_memory()[0])
            if (fastest := self._fastest(limit)) is not None:
                return fastest
            if limit is not None:
                self._explain_shortage(limit)
            if tables.is_complete:
                break
        return None

    def _evaluate(self, sources: Mapping[Value, Sharding]) -> Evaluation:
        return Evaluation(self._schedule, sources, self._cluster, dynamic=self._dynamic)

    def _fastest(self, limit: float | None) -> Mapping[Value, Sharding] | None:
        """Solve, add the constraint that the answer violates, and repeat until there is none."""
        program, fitting = self.program, None
        try:
            while (sources := program.solve(limit, for_memory=False)) is not None:
                found = self._evaluate(sources)
                step_index, memory = found.peak_memory()
                if limit is None or sum(memory) <= limit:
                    fitting = sources
                    hidden = self._cluster.overlap * found.overlapped_seconds
                    if hidden <= found.compute_seconds or not program.bound_overlap():
                        break
                elif not program.bound_memory_at(step_index):
                    program.exclude_last()  # it passed only within the solver's tolerance
        except TimeoutError:
            if fitting is None:
                raise
            program.ran_out_of_time = True
        return fitting

    def _explain_shortage(self, limit: float) -> None:
        """Raise `NoPlanError` with the least memory that would do, unless no plan is safe."""
        self._clock.begin("Finding the least memory that would do")
        program, peaks = self.program, []
        try:
            while (sources := program.solve(None, for_memory=True)) is not None:
                step_index, memory = self._evaluate(sources).peak_memory()
                peaks.append(sum(memory))
                if not program.bound_memory_at(step_index):
                    break
        except TimeoutError:
            program.ran_out_of_time = True
        if not peaks and not program.ran_out_of_time:
            return
        least = min(peaks, default=None)
        if least is None:
            detail = "The time ran out before one that needs more was found."
        elif self.is_pruned or program.ran_out_of_time:
            detail = (
                f"Not all could be compared, and the smallest that was found needs {least} bytes."
            )
        else:
            detail = f"The least that would is {least} bytes."
        raise NoPlanError(
            f"no plan on {self._schedule.mesh} fits in {limit:.0f} bytes a device. {detail} Raise "
            "the limit, or use more devices or a smaller batch.",
            least,
        )
