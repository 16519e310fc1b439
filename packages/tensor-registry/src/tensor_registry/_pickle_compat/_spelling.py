"""A path inside a pickled `Registry` from release 0.1.0."""

from tensor_registry._scan.paths import after, attribute, item, key, member, position

__all__ = ["after", "attribute", "item", "key", "member", "position"]
