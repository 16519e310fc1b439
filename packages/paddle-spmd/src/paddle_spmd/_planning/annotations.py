"""The shardings that a user gives by name."""

from collections.abc import Mapping
from difflib import get_close_matches
from fnmatch import filter as matching

from paddle_spmd._graph import Graph, Value
from paddle_spmd._sharding import Mesh, Sharding, Spec

Annotations = Mapping[str, Spec | Sharding]
"""Shardings by an input's name, or by a glob over the names of parameters and buffers."""


def resolve_annotations(graph: Graph, mesh: Mesh, shardings: Annotations) -> dict[Value, Sharding]:
    """Return the sharding of each source that a key matches.

    A later key overrides an earlier one. Mesh axes of size 1 are left out.
    """
    if not isinstance(shardings, Mapping):
        raise ValueError(f"expected shardings by name, as {{'x': ('dp', None)}}, not {shardings!r}")
    resolved = {}
    for key, spec in shardings.items():
        names = [key] if key in graph.sources else matching(graph.sources, str(key))
        if not names:
            raise ValueError(
                f"{key!r} matches no input, and no parameter that the forward pass uses. "
                f"The closest names are {', '.join(map(repr, _closest(str(key), graph)))}."
            )
        for name in names:
            value = graph.sources[name]
            try:
                sharding = Sharding.of(spec)
                sharding.check(value.shape, mesh)
                if sharding.partial:
                    raise ValueError("an input or a parameter cannot be partial")
            except ValueError as error:
                raise ValueError(f"cannot shard {name!r} by the key {key!r}: {error}") from None
            dims = (tuple(axis for axis in axes if mesh[axis] > 1) for axes in sharding.dims)
            resolved[value] = Sharding(tuple(dims))
    return resolved


def _closest(key: str, graph: Graph) -> list[str]:
    return get_close_matches(key, graph.sources, cutoff=0)
