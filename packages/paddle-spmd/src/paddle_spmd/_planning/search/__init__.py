"""Finds the cheapest shardings of a graph's inputs and parameters.

Paddle's rules determine every other sharding, so a plan consists of just those, and can always be
applied. `tables` lists the alternatives, and `program` chooses among them by integer programming.
"""

from numbers import Real
from time import monotonic

from paddle_spmd._graph import Graph
from paddle_spmd._planning.annotations import Annotations, resolve_annotations
from paddle_spmd._planning.check import check
from paddle_spmd._planning.cluster import Cluster
from paddle_spmd._planning.plan import Plan
from paddle_spmd._planning.propagate import Evaluation, resolve_cluster
from paddle_spmd._planning.schedule import Schedule
from paddle_spmd._planning.search.program import Program
from paddle_spmd._planning.search.tables import Tables
from paddle_spmd._sharding import Mesh


class NoPlanError(ValueError):
    """`search` found that no hazard-free plan fits.

    Args:
        message: The explanation.
        least_memory_bytes: The smallest memory limit that some plan meets, or None if every plan
            has a hazard.

    Attributes:
        least_memory_bytes: The argument of the same name.
    """

    def __init__(self, message: str, least_memory_bytes: int | None = None) -> None:
        super().__init__(message)
        self.least_memory_bytes = least_memory_bytes


def search(
    graph: Graph,
    mesh: Mesh,
    memory_bytes: float | None = None,
    *,
    pinned: Annotations | None = None,
    cluster: Cluster | str = "default",
    dynamic: bool = False,
    time_limit: float = 600,
) -> Plan:
    """Find the hazard-free plan with the least modelled time. Repeated layers are sharded alike.

    Args:
        graph: A graph from `trace`.
        mesh: The devices.
        memory_bytes: The most memory that a device may use. By default there is no limit.
        pinned: Shardings that must be kept, in the form that `propagate` takes.
        cluster: The hardware, or the name of a `Cluster.preset`.
        dynamic: Minimize the time in Paddle's dynamic mode, and not in a compiled program.
        time_limit: The solver's time in seconds. If it runs out, `search` warns and returns the
            best plan so far.

    Returns:
        The best plan.

    Raises:
        NoPlanError: No plan fits in the memory, or every plan has a hazard. Its
            `least_memory_bytes` is the least limit that would do.
        TimeoutError: No plan was found within the time limit.
        ValueError: An argument is invalid, as for `propagate`, or an op has too many alternatives
            on this mesh.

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
    schedule, hardware = Schedule(graph, mesh), resolve_cluster(cluster, mesh)
    pins = resolve_annotations(graph, mesh, pinned or {})
    tables = Tables(schedule, pins, hardware, dynamic=dynamic)
    program = Program(tables, monotonic() + time_limit)

    def solve(limit: float | None, *, for_memory: bool = False) -> Evaluation | None:
        """Solve, bound the memory at the step where the answer peaks, and repeat until it fits."""
        while (sources := program.solve(limit, for_memory=for_memory)) is not None:
            found = Evaluation(schedule, sources, hardware, dynamic=dynamic)
            step_index, memory = found.peak_memory()
            if not for_memory and (limit is None or sum(memory) <= limit):
                lacks_computation = (
                    hardware.overlap * found.overlapped_seconds > found.compute_seconds
                )
                if lacks_computation and program.bound_overlap():
                    continue
                return found
            if not program.bound_memory_at(step_index):
                if for_memory:
                    return found
                program.exclude_last()  # it passed only within the solver's tolerance
        return None

    pinned_only = Evaluation(schedule, pins, hardware, dynamic=dynamic)
    program.bound_memory_at(pinned_only.peak_memory()[0])
    if best := solve(memory_bytes):
        return best.plan(mesh)
    if memory_bytes is not None and (smallest := solve(None, for_memory=True)):
        least = sum(smallest.peak_memory()[1])
        raise NoPlanError(
            f"no plan on {mesh} fits in {memory_bytes:.0f} bytes a device. The least that would "
            f"is {least} bytes. Raise the limit, or use more devices or a smaller batch.",
            least,
        )
    hazards = check(pinned_only.plan(mesh))
    example = f" With only the pinned shardings, {hazards[0]}" if hazards else ""
    raise NoPlanError(f"every plan on {mesh} has a hazard.{example}")
