"""The names that pickles from 0.1.0 look up in `paddle_spmd._policy`."""

from paddle_spmd._inference.policy import Policy

__all__ = ["Policy"]
