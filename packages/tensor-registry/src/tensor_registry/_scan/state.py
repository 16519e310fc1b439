"""Sorts the objects that a walk finds into tensors, floats and the rest."""

import array
import gc
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from tensor_registry import _private
from tensor_registry._introspect import safe_isinstance
from tensor_registry._scan.edges import Edges
from tensor_registry._scan.exclusion import Exclusion
from tensor_registry._scan.handlers import handler_for
from tensor_registry._scan.walk import Node, PathCache, is_constant, walk
from tensor_registry._tensors.parts import decompose

ARRAYS = (torch.Tensor, np.ndarray, array.array, bytearray, torch.UntypedStorage)
_FLOATS = (float, complex, np.inexact)


class Entry(NamedTuple):
    """One dense tensor, and the node of the tensor or array that it is a part of."""

    tensor: torch.Tensor
    readonly_reason: str | None
    """Set if the tensor cannot be written."""
    node: Node


@dataclass
class State:
    """What a walk found, by path."""

    entries: dict[str, Entry] = field(default_factory=dict)
    forms: dict[str, str] = field(default_factory=dict)
    """Descriptions of tensors that are made of others."""
    floats: dict[str, Node] = field(default_factory=dict)
    opaque: list[str] = field(default_factory=list)
    """Objects that are known to hide their state."""
    first: dict[int, Node] = field(default_factory=dict)
    """The node through which each object was first reached, keyed by the object's id."""
    repeats: list[Node] = field(default_factory=list)
    """The later references to those objects."""
    references: list[tuple[Node, Edges]] = field(default_factory=list)
    """The edges of every object that was entered."""
    exclusion: Exclusion = field(default_factory=Exclusion)
    excluded: list[Node] = field(default_factory=list)
    matched_paths: set[str] = field(default_factory=set)
    """The paths of the nodes that the exclusion matched."""

    def objects(self) -> Iterator[object]:
        return (node.value for node in self.first.values())

    def unmatched_patterns(self) -> list[str]:
        """Return the patterns of the exclusion that name nothing, not even a None or a scalar."""
        suspects = self.exclusion.unmatched(self.matched_paths)
        if not suspects:
            return []
        others = [path for path, _ in self._children((object,))]
        return [
            pattern
            for pattern in Exclusion(suspects).unmatched(others)
            if not any(pattern.startswith((f"{p}.", f"{p}[")) for p in self.matched_paths)
        ]

    def aliases(self) -> dict[str, str]:
        """Map each later path of an object that holds tensors or floats to its first path."""
        holders: set[int] = set()
        for held in chain((entry.node for entry in self.entries.values()), self.floats.values()):
            node = held.parent
            while node is not None and id(node.value) not in holders:
                holders.add(id(node.value))
                node = node.parent
        repeats = (node for node in self.repeats if id(node.value) in holders)
        repeats = (node for node in repeats if not is_constant(node.value))
        path = PathCache().path
        return {path(node): path(self.first.get(id(node.value), node)) for node in repeats}

    def scalars(self, kinds: tuple[type, ...]) -> Iterator[tuple[str, Node]]:
        """Yield the scalars of the given types, nearest first. They are too many to store."""
        found = self._children(kinds)
        if self.exclusion:
            return ((path, node) for path, node in found if not self.exclusion.matches(path))
        return found

    def _children(self, kinds: tuple[type, ...]) -> Iterator[tuple[str, Node]]:
        paths = PathCache()
        for parent, edges in self.references:
            for position, (key, value) in enumerate(edges.items):
                if issubclass(type(value), kinds):
                    node = parent.child(value, edges, key, position)
                    yield paths.path(node), node


def find_state(model: object, exclusion: Exclusion) -> State:
    """Walk a model, leaving out what `exclusion` matches, and return its state."""
    references: list[tuple[Node, Edges]] = []
    matches: dict[int, Node] = {}
    matched_paths: set[str] = set()
    paths = PathCache()

    def skip(node: Node) -> bool:
        if not exclusion.matches(path := paths.path(node)):
            return id(node.value) in matches
        matched_paths.add(path)
        if not (safe_isinstance(node.value, _FLOATS) or is_constant(node.value)):
            matches.setdefault(id(node.value), node)
        return True

    with gc_paused():
        if exclusion:  # a first walk finds the matches, which an earlier route may also reach
            deque(walk(model, skip=skip), maxlen=0)
        state = collect(walk(model, skip=skip if exclusion else None, references=references))
    state.references, state.exclusion = references, exclusion
    state.excluded, state.matched_paths = list(matches.values()), matched_paths
    return state


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause garbage collection, which would double the time of a walk and free nothing."""
    if was_enabled := gc.isenabled():  # if it is off, another thread's walk may enable it soon
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def collect(nodes: Iterable[Node]) -> State:
    """Sort nodes into a `State`. A path that is already taken gets a suffix, such as `~2`."""
    state, paths = State(), PathCache()
    uses: dict[str, int] = {}

    def unique(path: str) -> str:
        count = uses[path] = uses.get(path, 0) + 1
        return path if count == 1 else f"{path}~{count}"

    for node in nodes:
        cls = type(node.value)
        if issubclass(cls, _FLOATS):
            state.floats[unique(paths.path(node))] = node
            continue
        if issubclass(cls, ARRAYS) and not handler_for(cls):
            path, parts = unique(paths.path(node)), decompose(node.value)
            if parts.form:
                state.forms[path] = parts.form
            for name, tensor in parts.tensors.items():
                part_path = unique(f"{path}.{name}".lstrip(".")) if name else path
                state.entries[part_path] = Entry(
                    tensor, node.readonly_reason or parts.readonly_reason, node
                )
        elif _private.is_opaque(node.value) and not handler_for(cls):
            state.opaque.append(node.path)
        if state.first.setdefault(id(node.value), node) is not node:
            state.repeats.append(node)
    return state
