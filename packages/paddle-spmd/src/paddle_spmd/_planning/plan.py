"""What some shardings lead to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import NamedTuple

from paddle_spmd._graph import Graph
from paddle_spmd._planning.cluster import Cluster
from paddle_spmd._sharding import Mesh, Sharding, Spec


@dataclass(frozen=True)
class Collective:
    """One occurrence of a collective."""

    kind: str
    """One of `all_reduce`, `reduce_scatter`, `all_gather` and `all_to_all`."""
    axis: str
    """The mesh axis whose devices take part."""
    bytes: int
    """Of each rank's input; of the largest, where the shards are uneven."""
    layer: str
    """The layer that left a partial value, or else the one that needs another sharding."""
    reason: str
    phase: str = "forward"
    """Or `backward`, or `optimizer`."""
    seconds: float = 0.0


class Memory(NamedTuple):
    """The bytes on the fullest device, at the fullest moment of a step."""

    weights: int = 0
    """Parameters and buffers."""
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0


@dataclass(frozen=True)
class Plan:
    """The result of `propagate` or `search`."""

    mesh: Mesh
    collectives: list[Collective]
    """In the order of execution. Outputs are neither gathered nor reduced."""
    outputs: list[Sharding]
    unknown_ops: list[str]
    """Ops that cannot be modelled. Each is taken to need whole inputs."""
    shardings: Mapping[str, Spec] = field(default_factory=dict)
    """Of every input, parameter and buffer, by name."""
    seconds: float = 0.0
    """The modelled time of a step."""
    memory: Memory = field(default_factory=Memory)
    cluster: Cluster = field(default_factory=Cluster.preset)
    dynamic: bool = False
    """Whether the figures are for Paddle's dynamic mode, and not for a compiled program."""
    graph: Graph = field(default_factory=lambda: Graph({}, (), ()), compare=False)

    @property
    def memory_bytes(self) -> int:
        """On each device: weights, gradients, optimizer state and live activations."""
        return sum(self.memory)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the plan and its graph as versioned JSON. An existing file is replaced whole."""
        from paddle_spmd._planning.plan_file import save

        save(self, path)

    @staticmethod
    def load(path: str | PathLike[str]) -> "Plan":
        """Read a saved plan. It needs no Paddle.

        Raises:
            ValueError: The file is not a plan, is damaged, or is from a later release.
        """
        from paddle_spmd._planning.plan_file import load

        return load(path)

    def __repr__(self) -> str:
        return (
            f"<Plan on {self.mesh}: {len(self.collectives)} collectives, {self.seconds:.3g} s, "
            f"{self.memory_bytes:,} bytes a device>"
        )
