"""The parts of a plan's prediction: its collectives, and its use of memory."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Collective:
    """One collective that Paddle will run under a plan.

    Attributes:
        kind: `all_reduce`, `reduce_scatter`, `all_gather` or `all_to_all`.
        axis: The mesh axis whose devices take part.
        bytes: The size of each rank's input, or of the largest if the shards are uneven.
        layer: For a reduction, the layer that produced the partial value. Otherwise, the layer
            that needs another sharding.
        reason: Which op needs which tensor resharded, from what and to what.
        phase: `forward`, `backward` or `optimizer`.
        seconds: The modelled time of the collective on its own.
        exposed_seconds: What it adds to the step. That is less than `seconds` for a weight or its
            gradient, whose collectives are bucketed, and overlap with computation.
    """

    kind: str
    axis: str
    bytes: int
    layer: str
    reason: str
    phase: str = "forward"
    seconds: float = 0.0
    exposed_seconds: float = field(default=0.0, compare=False)


class Memory(NamedTuple):
    """The bytes in use on the fullest device, at the peak of a step.

    Attributes:
        weights: The parameters and buffers.
        gradients: The gradients of the trainable parameters.
        optimizer: AdamW's two moments, and the float32 copies of 16-bit parameters.
        activations: The live intermediate tensors, including resharded copies.
    """

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
