"""A walk over everything that an object can reach."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tensor_registry._edges import Edges, Reader

# By id, since hashing a class runs its metaclass's code.
_STATELESS = frozenset(map(id, [str, bytes, type(None), bool]))
_NUMBERS = frozenset(map(id, [int, float, complex]))
_CONTAINERS = frozenset(map(id, [dict, OrderedDict, list, tuple, set]))


class Node(NamedTuple):
    """An object and the reference by which it was reached. Paths are spelled only on demand."""

    value: Any
    parent: "Node | None" = None
    edges: Edges | None = None
    key: Any = None
    position: int = 0
    depth: int = 0
    frozen: str | None = None
    """Why the object may not be written."""

    @property
    def step(self) -> str:
        return self.edges.spelling(self.key, self.position) if self.edges else ""

    @property
    def path(self) -> str:
        steps, node = [], self
        while node.parent is not None:
            steps.append(node.step)
            node = node.parent
        return "".join(reversed(steps)).removeprefix(".")


def walk(
    root: object,
    seen: set[int] | None = None,
    *,
    max_depth: float = math.inf,
    skip: Callable[[Node], bool] | None = None,
) -> Iterator[Node]:
    """Yield a node for each reference, and enter each object once, unless its id is in `seen`.

    Modules are entered first, so that they keep their registered names, and sets last, since their
    members have no names. Otherwise the nearest object comes first.
    """
    seen = set() if seen is None else seen
    readers: dict[int, Reader] = {}
    modules: deque[tuple[Node, Reader]] = deque()
    others: deque[tuple[Node, Reader]] = deque()
    sets: deque[tuple[Node, Reader]] = deque()
    entered = []  # keeps the ids in `seen` from being reused

    def schedule(node: Node) -> None:
        value = node.value
        cls = type(value)
        if id(value) in seen or node.depth >= max_depth:
            return
        reader = readers.get(id(cls)) or readers.setdefault(id(cls), Reader(cls))
        if reader.enters:
            seen.add(id(value))
            entered.append(value)
            (modules if reader.is_module else sets if reader.is_set else others).append(
                (node, reader)
            )

    if id(root) not in seen:
        yield (start := Node(root))
        schedule(start)
    while queue := modules or others or sets:
        parent, reader = queue.popleft()
        for edges in reader.edges(parent.value, parent.key, seen):
            depth, frozen = parent.depth + 1, parent.frozen or edges.frozen
            for position, (key, value) in enumerate(edges.items):
                kind = id(type(value))
                if kind in _STATELESS or (kind in _CONTAINERS and not value):
                    continue
                node = Node(value, parent, edges, key, position, depth, frozen)
                if skip is None or not skip(node):
                    yield node
                    if kind not in _NUMBERS:
                        schedule(node)
