"""The names that pickles from 0.1.0 look up in `paddle_spmd._merges`."""

from paddle_spmd._inference.merges import Preference as Wish
from paddle_spmd._inference.merges import by_role, cheapest, earliest, outermost

__all__ = ["Wish", "by_role", "cheapest", "earliest", "outermost"]
