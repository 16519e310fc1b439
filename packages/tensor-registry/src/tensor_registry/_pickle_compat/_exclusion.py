"""A path inside a pickled `Registry` from release 0.1.0."""

from tensor_registry._scan.exclusion import Exclusion

__all__ = ["Exclusion"]
