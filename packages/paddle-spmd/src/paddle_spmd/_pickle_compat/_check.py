"""The names that pickles from 0.1.0 look up in `paddle_spmd._check`."""

from paddle_spmd._planning.check import Hazard, check

__all__ = ["Hazard", "check"]
