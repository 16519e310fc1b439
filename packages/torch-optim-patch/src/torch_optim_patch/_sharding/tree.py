"""Converts nested state to and from the flat, dotted keys that a distributed checkpoint uses."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

_SEQUENCES = (list, tuple, deque)


def flatten_tree(tree: Mapping[Any, Any]) -> dict[str, Any]:
    """Flatten every dictionary, and every sequence that holds a tensor, into dotted keys."""
    return dict(_walk(tree, ""))


def unflatten_tree(flat: Mapping[str, Any], like: Any) -> Any:
    """Undo `flatten_tree`. Containers and keys get the types that they have in `like`."""
    known = dict(_children(like)) if isinstance(like, (Mapping, *_SEQUENCES)) else {}
    keys = {str(key): key for key in known}
    children: dict[str, Any] = {}
    branches: dict[str, dict[str, Any]] = {}
    for path, value in flat.items():
        if path in keys:  # a known key may itself contain a dot
            head, rest = path, ""
        else:
            head, _, rest = path.partition(".")
        if rest:
            branches.setdefault(head, {})[rest] = value
        children[head] = value
    for head, branch in branches.items():
        children[head] = unflatten_tree(branch, known.get(keys.get(head)))
    if isinstance(like, Mapping) or not all(map(str.isdecimal, children)):
        return {keys.get(head, head): child for head, child in children.items()}
    return _refill(like, [children[head] for head in sorted(children, key=int)])


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `function` to every tensor. Mutable containers are changed in place."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, dict | list | deque):
        for key, child in list(_children(tree)):
            tree[key] = map_tensors(function, child)
    elif isinstance(tree, tuple) and holds_tensor(tree):
        return _refill(tree, [map_tensors(function, child) for child in tree])
    return tree


def holds_tensor(tree: Any) -> bool:
    if isinstance(tree, (Mapping, *_SEQUENCES)):
        return any(holds_tensor(child) for _, child in _children(tree))
    return isinstance(tree, Tensor)


def _walk(tree: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, child in _children(tree):
        if isinstance(child, Mapping) or (isinstance(child, _SEQUENCES) and holds_tensor(child)):
            yield from _walk(child, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", child


def _children(tree: Any) -> Any:
    return tree.items() if isinstance(tree, Mapping) else enumerate(tree)


def _refill(like: Any, items: list[Any]) -> Any:
    if isinstance(like, deque):
        return deque(items, like.maxlen)
    if isinstance(like, tuple):
        return type(like)(*items) if hasattr(like, "_fields") else tuple(items)
    return items
