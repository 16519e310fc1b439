"""A path inside a pickled `Registry` from release 0.1.0."""

from tensor_registry._scan.edges import EdgeReader, Edges

Reader = EdgeReader

__all__ = ["Edges", "Reader"]
