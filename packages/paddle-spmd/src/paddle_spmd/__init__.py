"""Explains, checks and plans a Paddle model's parallelism, on one CPU and with no weights.

`trace`, `verify` and `apply` need Paddle. `paddle_spmd.rules` is about single ops.
"""

from paddle_spmd._apply import apply
from paddle_spmd._graph import Graph
from paddle_spmd._planning.check import Hazard, check
from paddle_spmd._planning.cluster import Cluster, Link
from paddle_spmd._planning.plan import Collective, Memory, Plan
from paddle_spmd._planning.propagate import propagate
from paddle_spmd._planning.search import NoPlanError, search
from paddle_spmd._sharding import Mesh, Sharding
from paddle_spmd._simulator import VerificationError
from paddle_spmd._trace import trace
from paddle_spmd._verify import Verification, verify

__all__ = [
    "Cluster",
    "Collective",
    "Graph",
    "Hazard",
    "Link",
    "Memory",
    "Mesh",
    "NoPlanError",
    "Plan",
    "Sharding",
    "Verification",
    "VerificationError",
    "apply",
    "check",
    "propagate",
    "search",
    "trace",
    "verify",
]
