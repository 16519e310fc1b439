"""The names that pickles from 0.1.0 look up in `paddle_spmd._search`."""

from paddle_spmd._planning.search import NoPlanError, search

__all__ = ["NoPlanError", "search"]
