"""Inspects objects and classes without running any of their code."""

import sys
import types
from typing import Any

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def safe_isinstance(obj: object, classes: type | tuple[type, ...]) -> bool:
    """Like `isinstance`, but never looks up `__class__`, which would wake a lazy proxy."""
    return issubclass(type(obj), classes)


def is_native(cls: type) -> bool:
    """Return whether a class was defined in C, and not by a `class` statement."""
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE


def is_importable(definition: Any) -> bool:
    """Return whether a class or function can be imported by name, and so is process-wide."""
    scope: Any = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        scope = vars(scope).get(name) if safe_isinstance(scope, (type, types.ModuleType)) else None
    return scope is definition
