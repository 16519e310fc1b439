"""A path inside a pickled `Registry` from release 0.1.0."""

from tensor_registry._scan.state import Entry, State

__all__ = ["Entry", "State"]
