"""Helpers for changing what one of Paddle's modules sees."""

from importlib import import_module
from typing import Any


class View:
    """Stands for an object, with some attributes changed. Its other users see no change."""

    def __init__(self, target: object, **changes: object) -> None:
        vars(self).update(changes, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


def module(name: str) -> Any:
    """Return a module of `paddle.distributed`, even if a function of its name hides it."""
    return import_module(f"paddle.distributed.{name}")
