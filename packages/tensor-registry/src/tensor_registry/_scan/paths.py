"""Formats the steps of a path. No step depends on an address or on the process.

Each formatter takes a key and its position in its container, and returns one step.
"""

import enum
import re
import types
from typing import Any

import numpy as np
import torch

from tensor_registry import _private
from tensor_registry._introspect import safe_isinstance

_LITERALS = (str, bytes, int, bool, float, type(None), torch.dtype, torch.device)
_WRAPPER_STEP = re.compile(rf"\.{_private.CHECKPOINT_WRAPPED}\b")


def without_wrappers(path: str) -> str:
    """Return the path that an object would have with no activation checkpointing."""
    if _private.CHECKPOINT_WRAPPED not in path:
        return path
    return _WRAPPER_STEP.sub("", f".{path}").removeprefix(".")


def attribute(name: Any, _: int) -> str:
    """Format an attribute, as `.weight`."""
    is_dunder = type(name) is str and name[:2] == "__"
    unstable = _private.PER_PROCESS_NAME.match(name) if is_dunder else None
    return f".{unstable[1] if unstable else name}"


def variable(name: Any, _: int) -> str:
    """Format a function's captured variable or default argument, as `.<scale>`."""
    return f".<{name}>"


def item(key: Any, index: int) -> str:
    """Format a container's item by its key, as `['cos']`, or else by its position, as `[#0]`."""
    return f"[{literal(key) or f'#{index}'}]"


def position(_: Any, index: int) -> str:
    return f"[#{index}]"


def after(previous: Any, index: int) -> str:
    """Format an item of a C container, of which only the order is known.

    The previous item is often this item's key, so the step includes it: `[#1 after 10]`.
    """
    formatted = None if previous is None else literal(previous)
    return f"[#{index} after {formatted}]" if formatted else f"[#{index}]"


def key(index: int, _: int) -> str:
    """Format an object that is itself a dict's key."""
    return f".keys[#{index}]"


def member(label: str, _: int) -> str:
    """Format a set's member, as `{torch.float32[8]}`."""
    return f"{{{label}}}"


def referent(_: Any, __: int) -> str:
    """Format the target of a weak reference."""
    return "()"


def nothing(_: Any, __: int) -> str:
    """Add no step, so that a handler's state has the path of its object."""
    return ""


def label(obj: Any) -> str:
    """Describe a set's member by its dtype and shape, its value, or its type."""
    if safe_isinstance(obj, torch.Tensor):
        with _private.without_overrides():
            return f"{obj.dtype}{list(obj.shape)}"
    return literal(obj) or type(obj).__name__


def literal(obj: Any) -> str | None:
    """Return a key as Python source, or None if that text could differ between processes."""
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
