"""The names that pickles from 0.1.0 look up in `paddle_spmd._operation`."""

from paddle_spmd._inference.operation import Operation, Strategy

__all__ = ["Operation", "Strategy"]
