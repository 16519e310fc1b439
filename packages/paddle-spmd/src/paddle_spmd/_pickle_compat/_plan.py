"""The names that pickles from 0.1.0 look up in `paddle_spmd._plan`."""

from paddle_spmd._planning.plan import Plan
from paddle_spmd._planning.results import Collective, Memory

__all__ = ["Collective", "Memory", "Plan"]
