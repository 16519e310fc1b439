"""A plan: shardings for a graph, with the collectives, time and memory that they lead to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike

from paddle_spmd._graph import Graph
from paddle_spmd._planning import plan_file
from paddle_spmd._planning.cluster import Cluster
from paddle_spmd._planning.results import Collective, Memory
from paddle_spmd._sharding import Mesh, Sharding, Spec


@dataclass(frozen=True)
class Plan:
    """Shardings for a model, with what Paddle is predicted to do under them.

    `propagate` and `search` return a plan. `check`, `verify` and `apply` take one.

    Attributes:
        mesh: The devices.
        collectives: Every collective of a step, in the order of execution. The model's outputs
            are neither gathered nor reduced.
        outputs: The sharding of each of the model's outputs.
        unknown_ops: The ops that cannot be modelled. Each is assumed to need replicated inputs.
        shardings: The spec of every input, parameter and buffer, by name.
        seconds: The modelled time of a step.
        memory: The peak memory of a device, by use.
        cluster: The hardware on which the time was modelled.
        dynamic: Whether the figures are for Paddle's dynamic mode, and not for a compiled program.
        graph: The graph that the plan was made for.
        assumptions: What the prediction had to assume or leave out, as sentences.
    """

    mesh: Mesh
    collectives: list[Collective]
    outputs: list[Sharding]
    unknown_ops: list[str]
    shardings: Mapping[str, Spec] = field(default_factory=dict)
    seconds: float = 0.0
    memory: Memory = field(default_factory=Memory)
    cluster: Cluster = field(default_factory=Cluster.preset)
    dynamic: bool = False
    graph: Graph = field(default_factory=lambda: Graph({}, (), ()), compare=False)
    assumptions: tuple[str, ...] = ()

    @property
    def memory_bytes(self) -> int:
        """The peak memory of a device: weights, gradients, optimizer state and activations."""
        return sum(self.memory)

    @property
    def fits(self) -> bool:
        """Whether `memory_bytes` is within the cluster's, or that is not known."""
        return self.cluster.memory_bytes is None or self.memory_bytes <= self.cluster.memory_bytes

    def save(self, path: str | PathLike[str]) -> None:
        """Write the plan and its graph as versioned JSON.

        Args:
            path: The file to write. An existing file is replaced atomically.

        Raises:
            OSError: The folder does not exist, or the file cannot be written.

        Example:
            ```python
            import paddle
            from paddle_spmd import Mesh, Plan, propagate, trace

            graph = trace(paddle.nn.Linear(16, 4), [paddle.static.InputSpec([8, 16])])
            plan = propagate(graph, Mesh(mp=2), {"weight": (None, "mp")})
            plan.save("plan.json")
            print(Plan.load("plan.json") == plan)  # True
            ```
        """
        fields = plan_file.PlanFields(
            mesh=self.mesh,
            collectives=self.collectives,
            outputs=self.outputs,
            unknown_ops=self.unknown_ops,
            shardings=self.shardings,
            seconds=self.seconds,
            memory=self.memory,
            cluster=self.cluster,
            dynamic=self.dynamic,
            graph=self.graph,
            assumptions=self.assumptions,
        )
        plan_file.save(fields, path)

    @staticmethod
    def load(path: str | PathLike[str]) -> "Plan":
        """Read a saved plan. Paddle is not needed.

        Args:
            path: A file that `Plan.save` or `paddle-spmd plan --output` wrote.

        Returns:
            The plan, with its graph.

        Raises:
            ValueError: The file is not a plan, is damaged, or is from a later release.
            OSError: The file cannot be read.
        """
        return Plan(**plan_file.load(path)._asdict())

    def __repr__(self) -> str:
        subject = "Plan" if self.fits else "Plan that exceeds its devices' memory,"
        return (
            f"<{subject} on {self.mesh}: {len(self.collectives)} collectives, "
            f"{self.seconds:.3g} s, {self.memory_bytes:,} bytes a device>"
        )
