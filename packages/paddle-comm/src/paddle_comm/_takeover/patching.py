"""Two ways to change Paddle that also reach the names which a program has already imported."""

import inspect
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import FunctionType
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


def wrap(function: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    """Make `function` call `wrapper(original, ...)`, by replacing the function object's code."""
    target = inspect.unwrap(function)
    original = FunctionType(target.__code__, target.__globals__, argdefs=target.__defaults__)
    original.__kwdefaults__ = target.__kwdefaults__
    target.__code__ = _forward.__code__
    target.__kwdefaults__ = {"_wrapper": partial(wrapper, original)}
    target.__wrapped__ = original  # for `inspect.signature`


def _forward(*arguments: Any, _wrapper: Callable[..., Any], **options: Any) -> Any:
    return _wrapper(*arguments, **options)
