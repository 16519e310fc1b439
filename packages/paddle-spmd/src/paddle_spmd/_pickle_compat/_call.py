"""The names that pickles from 0.1.0 look up in `paddle_spmd._call`."""

from paddle_spmd._rules.call import Call, describe

__all__ = ["Call", "describe"]
