"""The path of a pickled reference to `register_handler` in release 0.1.0."""

from tensor_registry._scan.handlers import register_handler

__all__ = ["register_handler"]
