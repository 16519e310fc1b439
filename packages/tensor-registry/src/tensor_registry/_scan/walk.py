"""Walks the graph of objects that can be reached from a root."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tensor_registry._errors import RegistryError
from tensor_registry._scan.edges import ClassCache, EdgeReader, Edges

# These hold ids, since hashing a class can run its metaclass's code.
_STATELESS = frozenset(map(id, [str, bytes, type(None), bool, int]))
_NUMBERS = frozenset(map(id, [float, complex]))
_CONTAINERS = frozenset(map(id, [dict, OrderedDict, list, tuple, set]))
_MAX_CONSTANT_LENGTH = 16
_MAX_CACHED_DEPTH = 64


class Node(NamedTuple):
    """An object and the reference by which it was reached. Its path is formatted on demand."""

    value: Any
    parent: "Node | None" = None
    edges: Edges | None = None
    key: Any = None
    position: int = 0
    depth: int = 0
    readonly_reason: str | None = None
    """Set if the object may not be written."""
    is_handled: bool = False
    """Whether the object was reached through a user's handler."""

    def child(self, value: Any, edges: Edges, key: Any, position: int) -> "Node":
        reason = self.readonly_reason or edges.readonly_reason
        is_handled = self.is_handled or bool(edges.commit)
        # This runs for every reference, and the class's own constructor would slow a scan down.
        fields = value, self, edges, key, position, self.depth + 1, reason, is_handled
        return tuple.__new__(Node, fields)

    @property
    def step(self) -> str:
        return self.edges.format_step(self.key, self.position) if self.edges else ""

    @property
    def path(self) -> str:
        steps, node = [], self
        while node.parent is not None:
            steps.append(node.step)
            node = node.parent
        return "".join(reversed(steps)).removeprefix(".")

    @contextmanager
    def reporting_errors(self, failure: str) -> Iterator[None]:
        """Turn an exception from a user's handler into a `RegistryError` that names this path."""
        try:
            yield
        except Exception as error:
            cause = f"{failure}: {type(error).__name__}: {error}"
            raise RegistryError("a handler failed.", {self.path: cause}) from error


class PathCache:
    """Formats the paths of many nodes, and each holder's only once."""

    def __init__(self) -> None:
        self._prefixes: dict[int, tuple[Node, str]] = {}

    def path(self, node: Node) -> str:
        if node.depth > _MAX_CACHED_DEPTH:  # a long chain's prefixes would take quadratic memory
            return node.path
        return self._steps(node).removeprefix(".")

    def _steps(self, node: Node) -> str:
        parent = node.parent
        if parent is None or node.edges is None:
            return ""
        if (known := self._prefixes.get(id(parent))) is None:
            known = self._prefixes[id(parent)] = parent, self._steps(parent)
        return known[1] + node.edges.format_step(node.key, node.position)


def is_constant(value: Any) -> bool:
    """Return whether this is a short tuple of numbers, such as Adam's betas.

    Python shares such tuples or not by chance, so their identity says nothing about the model.
    """
    if type(value) is not tuple or len(value) > _MAX_CONSTANT_LENGTH:
        return False
    kinds = {id(type(item)) for item in value}
    return bool(kinds & _NUMBERS) and kinds - _NUMBERS <= _STATELESS


def walk(
    root: object,
    seen: set[int] | None = None,
    *,
    max_depth: float = math.inf,
    skip: Callable[[Node], bool] | None = None,
    references: list[tuple[Node, Edges]] | None = None,
) -> Iterator[Node]:
    """Yield a node for each reference, and enter each object whose id is not in `seen` once.

    Modules are entered first, so that they keep their registered names. Sets are entered last,
    since their members have no names. Other objects are entered breadth first, and a constant tuple
    is entered at every reference to it.

    Integers, booleans and strings get no node. They appear in the edges appended to `references`.
    """
    seen = set() if seen is None else seen
    readers: dict[int, EdgeReader] = {}
    classes: ClassCache = {}
    modules: deque[tuple[Node, EdgeReader]] = deque()
    others: deque[tuple[Node, EdgeReader]] = deque()
    sets: deque[tuple[Node, EdgeReader]] = deque()
    entered = []  # keeps the ids in `seen` from being reused

    def schedule(node: Node) -> None:
        value = node.value
        cls = type(value)
        if (id(value) in seen and not is_constant(value)) or node.depth >= max_depth:
            return
        reader = readers.get(id(cls)) or readers.setdefault(id(cls), EdgeReader(cls, classes))
        if reader.enters:
            seen.add(id(value))
            entered.append(value)
            if reader.is_module:
                modules.append((node, reader))
            elif reader.is_set:
                sets.append((node, reader))
            else:
                others.append((node, reader))

    if id(root) not in seen:
        yield (start := Node(root))
        schedule(start)
    while queue := modules or others or sets:
        parent, reader = queue.popleft()
        if reader.handler:
            with parent.reporting_errors("its handler could not read it"):
                found = reader.handler_edges(parent.value)
        else:
            found = reader.edges(parent.value, parent.key, seen)
        for edges in found:
            if references is not None:
                references.append((parent, edges))
            for position, (key, value) in enumerate(edges.items):
                kind = id(type(value))
                if kind in _STATELESS or (kind in _CONTAINERS and not value):
                    continue
                node = parent.child(value, edges, key, position)
                if skip is None or not skip(node):
                    yield node
                    if kind not in _NUMBERS:
                        schedule(node)
