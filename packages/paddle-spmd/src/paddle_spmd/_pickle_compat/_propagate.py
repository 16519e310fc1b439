"""The names that pickles from 0.1.0 look up in `paddle_spmd._propagate`."""

from paddle_spmd._planning.propagate import propagate

__all__ = ["propagate"]
