"""Lists the references that one object holds, without running its code.

Attributes are read through the interpreter's own descriptors, and containers through their built-in
base class, so properties, `__getattr__` and overridden iterators never run. The garbage collector
reports any other references.
"""

import enum
import gc
import io
import logging
import sys
import threading
import types
import weakref
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from tensor_registry import _private
from tensor_registry._introspect import is_importable, is_native, safe_isinstance
from tensor_registry._scan import paths as paths
from tensor_registry._scan.handlers import handler_for


class Edges(NamedTuple):
    """A group of references from one object, all formatted and reassigned in the same way."""

    items: Iterable[tuple[Any, Any]]
    """A snapshot of the keys and the objects that they refer to."""
    format_step: Callable[[Any, int], str]
    """Turns a key and its position into one step of a path."""
    holder: Any = None
    assign: Callable[[Any, Any, Any], None] | None = None
    """Replaces a reference, given the holder, a key and a new value. None if that is impossible."""
    readonly_reason: str | None = None
    """Set if nothing that is reached through these references may be written."""
    commit: Callable[[], object] | None = None
    """Passes a handler's state back to its object, after a copy has written that state."""


_PROCESS_WIDE = (
    types.ModuleType,
    types.FrameType,
    types.CodeType,
    types.TracebackType,
    logging.Filterer,
    logging.LoggerAdapter,
    logging.Manager,
    threading.Thread,
    io.TextIOWrapper,
    enum.Enum,
    DeviceMesh,
    *_private.OPERATOR_TYPES,
)
"""The walk does not enter these, since they belong to the process and not to the model."""
_DATA = (torch.Tensor, np.ndarray)
_NATIVE_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)

ClassCache = dict[int, tuple[Any, dict[str, Any], bool]]
"""By id, what `_summarize` found in each class during one walk. Most classes share their bases."""


class EdgeReader:
    """Lists the edges of one class's instances."""

    def __init__(self, cls: type, classes: ClassCache) -> None:
        self.cls = cls
        self.handler = handler_for(cls)
        self.enters = bool(self.handler) or not issubclass(cls, _PROCESS_WIDE)
        self.is_module = issubclass(cls, torch.nn.Module)
        self.is_set = issubclass(cls, set | frozenset)
        self.contents = next((_CONTENTS[base] for base in cls.__mro__ if base in _CONTENTS), None)
        self.instance_dict: Any = None
        self.slots: dict[str, Any] = {}
        self.class_has_state = False
        for base in reversed(cls.__mro__):
            if id(base) not in classes:
                classes[id(base)] = _summarize(base)
            instance_dict, slots, has_state = classes[id(base)]
            self.instance_dict = instance_dict or self.instance_dict
            self.slots |= slots
            self.class_has_state |= has_state
        self.scratch = _private.scratch_attributes(cls)
        # A tensor's native part holds its gradient and graph, which are not the model's state.
        self.has_native_part = any(map(is_native, cls.__mro__[:-1])) and not issubclass(cls, _DATA)

    def edges(self, obj: Any, name: object, seen: Container[int]) -> list[Edges]:
        """List the edges of `obj`, which was reached by the key `name`. `seen` has visited ids."""
        if issubclass(self.cls, type):
            return [Edges(_class_state(obj), paths.attribute, obj, type.__setattr__)]
        if self.cls is types.FunctionType:
            return _function(obj)
        found = list(self._attributes(obj))
        if self.contents:
            found += self.contents(obj, name)
        elif self.is_set:
            found += _members(obj, seen)
        elif self.has_native_part:
            named = {id(child) for group in found for _, child in group.items}
            named.update(id(group.holder) for group in found)
            rest = [x for x in gc.get_referents(obj) if id(x) not in named and x is not self.cls]
            found.append(Edges(list(pairwise([None, *rest])), paths.after))
        if self.class_has_state:
            found.append(Edges([("__class__", self.cls)], paths.attribute))
        return found

    def handler_edges(self, obj: Any) -> list[Edges]:
        """Call the user's handler, and return one edge to the state that it reads."""
        assert self.handler is not None
        read, write = self.handler
        state = [read(obj)]
        if handler_for(type(state[0])) is self.handler:
            raise TypeError(
                "it returned another object of the same type, and not that object's state"
            )

        def commit() -> None:
            if write:
                write(obj, state[0])

        return [Edges([(0, state[0])], paths.nothing, state, list.__setitem__, commit=commit)]

    def _attributes(self, obj: Any) -> Iterator[Edges]:
        if self.instance_dict is not None:
            namespace = self.instance_dict.__get__(obj)
            items = dict.copy(namespace)
            for name in self.scratch:
                items.pop(name, None)
            if self.is_module:  # registered names come first, and are formatted as attributes
                for name in _private.MODULE_TABLES:
                    if issubclass(type(items.get(name)), dict) and (table := items.pop(name)):
                        registered = list(dict.items(table))
                        yield Edges(registered, paths.attribute, table, dict.__setitem__)
            if items:
                yield Edges(items.items(), paths.attribute, namespace, dict.__setitem__)
        if self.slots:
            filled = []
            for name, slot in self.slots.items():
                with suppress(AttributeError):
                    filled.append((name, slot.__get__(obj)))
            yield Edges(
                filled, paths.attribute, obj, None if is_native(self.cls) else self._set_slot
            )

    def _set_slot(self, obj: Any, name: str, value: Any) -> None:
        self.slots[name].__set__(obj, value)


def _summarize(cls: type) -> tuple[Any, dict[str, Any], bool]:
    """Return a class's own `__dict__` descriptor, its own slots, and whether it holds state."""
    members = vars(cls)
    descriptor = members.get("__dict__")
    slots = {name: x for name, x in members.items() if type(x) is types.MemberDescriptorType}
    slots.pop("__dict__", None)
    is_native_descriptor = safe_isinstance(descriptor, _NATIVE_DESCRIPTORS)
    return descriptor if is_native_descriptor else None, slots, bool(_own_state(cls))


def _class_state(cls: type) -> list[tuple[str, Any]]:
    """Return a class's attributes. For an importable class, return only its tensors and arrays."""
    state: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        state |= _own_state(base)
    return list(state.items())


def _own_state(cls: type) -> dict[str, Any]:
    if is_native(cls):
        return {}
    shared = is_importable(cls)
    return {
        name: value
        for name, value in vars(cls).items()
        if issubclass(type(value), _DATA) or not (shared or name.startswith("__"))
    }


def _function(function: types.FunctionType) -> list[Edges]:
    code = function.__code__
    captured = []
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has not been assigned yet
            captured.append(Edges([(name, cell.cell_contents)], paths.variable, cell, _set_cell))
    positional = code.co_varnames[: code.co_argcount]
    defaults, keywords = function.__defaults__ or (), function.__kwdefaults__ or {}
    found = [
        *captured,
        Edges(list(zip(positional[::-1], defaults[::-1], strict=False)), paths.variable),
        Edges(list(keywords.items()), paths.variable, keywords, dict.__setitem__),
        Edges(list(vars(function).items()), paths.attribute, vars(function), dict.__setitem__),
    ]
    if not is_importable(function):
        return found
    return [
        group._replace(items=[x for x in group.items if safe_isinstance(x[1], _DATA)])
        for group in found
    ]


def _set_cell(cell: types.CellType, _: str, value: Any) -> None:
    cell.cell_contents = value


def _mapping(mapping: dict[Any, Any], name: object) -> list[Edges]:
    items = list(dict.items(mapping))
    module = dict.get(mapping, "__name__")
    if type(module) is str and getattr(sys.modules.get(module), "__dict__", None) is mapping:
        return []
    # torch numbers hooks by a counter, which differs between processes.
    hooks = type(name) is str and "hooks" in name and all(type(key) is int for key, _ in items)
    return [
        Edges(items, paths.position if hooks else paths.item, mapping, dict.__setitem__),
        Edges([(i, key) for i, (key, _) in enumerate(items) if not paths.literal(key)], paths.key),
    ]


def _sequence(base: Any) -> Callable[[Any, object], list[Edges]]:
    assign = getattr(base, "__setitem__", None)
    return lambda obj, _: [Edges(list(enumerate(base.__iter__(obj))), paths.item, obj, assign)]


def _object_array(array: Any, _: object) -> list[Edges]:
    plain = np.asarray(array)
    return [Edges(list(np.ndenumerate(plain)), paths.item)] if plain.dtype == object else []


def _weak_reference(reference: Any, _: object) -> list[Edges]:
    return [Edges([("", weakref.ref.__call__(reference))], paths.referent)]


def _weak_proxy(proxy: Any, _: object) -> list[Edges]:
    with suppress(ReferenceError, AttributeError):
        return [Edges([("", proxy.__getattribute__.__self__)], paths.referent)]
    return []


def _script_object(obj: Any, _: object) -> list[Edges]:
    state = [("__getstate__()", _private.script_state(obj))]
    return [Edges(state, paths.attribute, readonly_reason="it is packed inside a C++ object")]


_CONTENTS: dict[Any, Callable[[Any, object], list[Edges]]] = {
    dict: _mapping,
    **{base: _sequence(base) for base in (list, tuple, deque)},
    np.ndarray: _object_array,
    weakref.ReferenceType: _weak_reference,
    **dict.fromkeys(weakref.ProxyTypes, _weak_proxy),
    _private.SCRIPT_OBJECT: _script_object,
}


def _members(members: Any, seen: Container[int]) -> list[Edges]:
    """List a set's members. A set has no order, so each member is named by its label."""
    base: Any = set if safe_isinstance(members, set) else frozenset
    labeled = [(paths.label(x), x) for x in list(base.__iter__(members)) if id(x) not in seen]
    counts = Counter(label for label, _ in labeled)
    reason = "it is in one of several set members that look alike, so it cannot be paired"
    return [
        Edges(
            [(label, member)],
            paths.member,
            # Bare tensors may be paired in any order, since the resulting set is the same.
            readonly_reason=reason
            if counts[label] > 1 and not safe_isinstance(member, _DATA)
            else None,
        )
        for label, member in sorted(labeled, key=lambda pair: pair[0])
    ]
