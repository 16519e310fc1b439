"""Everything that a model holds, by path."""

import array
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from tensor_registry import _private
from tensor_registry._digest import crc
from tensor_registry._inert import is_a
from tensor_registry._memory import has_data
from tensor_registry._parts import take_apart
from tensor_registry._walk import Node, walk

_ARRAYS = (torch.Tensor, np.ndarray, array.array)
_FLOATS = (float, complex, np.inexact)


class Entry(NamedTuple):
    tensor: torch.Tensor
    frozen: str | None
    """Why it cannot be written."""
    node: Node


@dataclass
class State:
    """What a walk found, by path."""

    entries: dict[str, Entry] = field(default_factory=dict)
    forms: dict[str, str] = field(default_factory=dict)
    """Descriptions of tensors that are made of others."""
    floats: dict[str, Node] = field(default_factory=dict)
    integers: list[Node] = field(default_factory=list)
    """Rarely needed, so their paths are not spelled."""
    opaque: list[str] = field(default_factory=list)
    """Objects that are known to hide their state."""
    first: dict[int, Node] = field(default_factory=dict)
    """By id, the reference through which each other object was entered."""
    repeats: list[Node] = field(default_factory=list)
    """The later references to those objects."""
    excluded: list[Node] = field(default_factory=list)

    def aliases(self) -> dict[str, str]:
        """From each later reference to an object that holds tensors, to the object's own path."""
        holders: set[int] = set()
        for entry in self.entries.values():
            node = entry.node.parent
            while node is not None and id(node.value) not in holders:
                holders.add(id(node.value))
                node = node.parent
        repeats = (node for node in self.repeats if id(node.value) in holders)
        return {node.path: self.first.get(id(node.value), node).path for node in repeats}


class Registry(Mapping[str, torch.Tensor]):
    """The result of `scan`: a read-only mapping from each path to a dense tensor.

    The tensors share the model's memory, except the parts of legacy quantized tensors and NumPy
    arrays that torch cannot view, which are copies. A tied tensor appears under each of its paths.
    """

    def __init__(self, state: State) -> None:
        self._state = state

    def __getitem__(self, path: str) -> torch.Tensor:
        return self._state.entries[path].tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._state.entries)

    def __len__(self) -> int:
        return len(self._state.entries)

    def __repr__(self) -> str:
        return f"<Registry of {len(self)} tensors and {len(self._state.floats)} floats>"

    @property
    def floats(self) -> dict[str, float | complex]:
        """The Python and NumPy floats beside the tensors, as they were at the scan."""
        return {path: node.value for path, node in self._state.floats.items()}

    def digests(self) -> dict[str, str | None]:
        """The `digest` of each tensor as it is now, or None for one that has no data."""
        return {
            path: f"{crc(tensor):016x}" if has_data(tensor) else None
            for path, tensor in self.items()
        }


def scan(model: object, *, exclude: str | Iterable[str] = ()) -> Registry:
    """Find every tensor that `model` can reach, without changing it or running its code.

    Args:
        model: A module, or any other object.
        exclude: Paths of objects to leave out, by whatever route they are reached. `*` matches any
            text, and every other character stands for itself.
    """
    return Registry(find_state(model, compile_patterns(exclude)))


def compile_patterns(exclude: str | Iterable[str]) -> re.Pattern[str] | None:
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    regex = "|".join(re.escape(text).replace(r"\*", ".*") for text in patterns)
    return re.compile(regex) if patterns else None


def find_state(model: object, exclude: re.Pattern[str] | None) -> State:
    if exclude is None:
        return collect(walk(model))
    matches: dict[int, Node] = {}

    def skip(node: Node) -> bool:
        if not exclude.fullmatch(node.path):
            return id(node.value) in matches
        if not is_a(node.value, _FLOATS) and type(node.value) is not int:
            matches.setdefault(id(node.value), node)
        return True

    # A first walk learns what the patterns match, which may also be reached by an earlier route.
    deque(walk(model, skip=skip), maxlen=0)
    state = collect(walk(model, skip=skip))
    state.excluded = list(matches.values())
    return state


def collect(nodes: Iterable[Node]) -> State:
    state, uses = State(), Counter[str]()

    def unique(path: str) -> str:
        uses[path] += 1
        return path if uses[path] == 1 else f"{path}~{uses[path]}"

    for node in nodes:
        cls = type(node.value)
        if cls is int:
            state.integers.append(node)
        elif issubclass(cls, _FLOATS):
            state.floats[unique(node.path)] = node
        elif issubclass(cls, _ARRAYS):
            path, parts = unique(node.path), take_apart(node.value)
            if parts.form:
                state.forms[path] = parts.form
            for name, tensor in parts.tensors.items():
                part_path = unique(f"{path}.{name}".lstrip(".")) if name else path
                state.entries[part_path] = Entry(tensor, node.frozen or parts.frozen, node)
        elif _private.hides_its_state(node.value):
            state.opaque.append(node.path)
        elif state.first.setdefault(id(node.value), node) is not node:
            state.repeats.append(node)
    return state
