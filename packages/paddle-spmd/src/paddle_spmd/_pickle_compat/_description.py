"""The names that pickles from 0.1.0 look up in `paddle_spmd._description`."""

from paddle_spmd._inference.description import Description

__all__ = ["Description"]
