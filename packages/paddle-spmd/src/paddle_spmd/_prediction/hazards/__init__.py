"""The conditions under which Paddle computes a wrong result, or crashes.

Each is a predicate on an `OpExecution`, which `@hazard` registers with its cause and its fix.
"""

from paddle_spmd._prediction.hazards import (  # noqa: F401
    arithmetic,
    convolution,
    gradients,
    indexing,
    resharding,
    static_mode,
)
from paddle_spmd._prediction.hazards.registry import CRASH, SLOW, WRONG, Fault, find_faults

__all__ = ["CRASH", "SLOW", "WRONG", "Fault", "find_faults"]
