"""Questions about an object that can be answered without running its code."""

import sys
import types
from typing import Any

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def safe_isinstance(obj: object, classes: type | tuple[type, ...]) -> bool:
    """`isinstance`, without the look-up of `__class__` that wakes lazy proxies."""
    return issubclass(type(obj), classes)


def is_native(cls: type) -> bool:
    """Whether a class was made by C code, and not by a `class` statement."""
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE


def is_importable(definition: Any) -> bool:
    """Whether a class or function can be imported by its name, and so belongs to the process."""
    scope: Any = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        scope = vars(scope).get(name) if safe_isinstance(scope, (type, types.ModuleType)) else None
    return scope is definition
