"""The names that pickles from 0.1.0 look up in `paddle_spmd._reshard`."""

from paddle_spmd._inference.reshard import Step, reshard

__all__ = ["Step", "reshard"]
