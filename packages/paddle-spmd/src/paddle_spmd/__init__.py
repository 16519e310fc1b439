"""Sound sharding rules for Paddle, and their propagation through a model.

Only `trace` needs Paddle.
"""

from paddle_spmd._graph import Graph
from paddle_spmd._propagate import Collective, Plan, propagate
from paddle_spmd._sharding import Mesh, Sharding
from paddle_spmd._trace import trace

__all__ = ["Collective", "Graph", "Mesh", "Plan", "Sharding", "propagate", "trace"]
