"""How the steps of a path are written. No step depends on an address or on the process."""

import enum
import types
from typing import Any

import numpy as np
import torch

from tensor_registry import _private
from tensor_registry._introspect import safe_isinstance

_LITERALS = (str, bytes, int, bool, float, type(None), torch.dtype, torch.device)


def attribute(name: Any, _: int) -> str:
    unstable = _private.PER_PROCESS_NAME.match(name) if type(name) is str else None
    return f".{unstable[1] if unstable else name}"


def variable(name: Any, _: int) -> str:
    """A function's captured variable, or a default argument."""
    return f".<{name}>"


def item(key: Any, index: int) -> str:
    return f"[{literal(key) or f'#{index}'}]"


def position(_: Any, index: int) -> str:
    return f"[#{index}]"


def after(previous: Any, index: int) -> str:
    """An item of a container that is opaque but for its order. Often it follows its key."""
    formatted = None if previous is None else literal(previous)
    return f"[#{index} after {formatted}]" if formatted else f"[#{index}]"


def key(index: int, _: int) -> str:
    return f".keys[#{index}]"


def member(label: str, _: int) -> str:
    return f"{{{label}}}"


def referent(_: Any, __: int) -> str:
    return "()"


def nothing(_: Any, __: int) -> str:
    return ""


def label(obj: Any) -> str:
    """What a set member looks like."""
    if safe_isinstance(obj, torch.Tensor):
        with _private.without_overrides():
            return f"{obj.dtype}{list(obj.shape)}"
    return literal(obj) or type(obj).__name__


def literal(obj: Any) -> str | None:
    """How a key is written in Python, if that is the same in every process."""
    if type(obj) in _LITERALS:
        return repr(obj)
    if safe_isinstance(obj, enum.Enum):
        return f"{type(obj).__name__}.{obj.name}"
    if safe_isinstance(obj, (type, types.FunctionType)):
        return f"{obj.__module__}.{obj.__qualname__}"
    if safe_isinstance(obj, tuple):
        parts = [literal(part) for part in tuple.__iter__(obj)]
        return f"({', '.join(filter(None, parts))})" if all(parts) else None
    if safe_isinstance(obj, np.integer):
        return repr(obj.item())
    if safe_isinstance(obj, str):
        return str.__repr__(obj)
    return int.__repr__(obj) if safe_isinstance(obj, int) else None
