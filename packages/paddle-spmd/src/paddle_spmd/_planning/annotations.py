"""The shardings that a user gives by name."""

from collections.abc import Mapping
from difflib import get_close_matches
from fnmatch import filter as matching

from paddle_spmd._graph import RESHARD, Graph, Value
from paddle_spmd._sharding import Mesh, Sharding, Spec

Annotations = Mapping[str, Spec | Sharding]
"""Shardings by an input's name, or by a glob over the names of parameters and buffers."""


def resolve_annotations(graph: Graph, mesh: Mesh, shardings: Annotations) -> dict[Value, Sharding]:
    """Return the sharding of each source that a key matches.

    A later key overrides an earlier one, and any key overrides the model's own placements. Mesh
    axes of size 1 are left out.
    """
    if not isinstance(shardings, Mapping):
        raise ValueError(f"expected shardings by name, as {{'x': ('dp', None)}}, not {shardings!r}")
    resolved = {}
    for key, spec in *graph.placements, *shardings.items():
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


def resolve_mesh(graph: Graph, mesh: Mesh | None) -> Mesh:
    """Return the mesh, by default the model's own, after checking that it has the model's axes."""
    if not isinstance(graph, Graph):
        raise ValueError(f"expected the graph that trace gives, not {type(graph).__name__}")
    if mesh is None and graph.mesh is None:
        raise ValueError("the model has no placements of its own, so name a mesh, as Mesh(dp=2)")
    mesh = graph.mesh if mesh is None else mesh
    if not isinstance(mesh, Mesh):
        raise ValueError(f"expected a Mesh, such as Mesh(dp=2, mp=4), not {mesh!r}")
    used = {axis for _, spec in graph.placements for axis in Sharding.of(spec).axes}
    for op in graph.ops:
        if op.name == RESHARD:
            used.update(axis for axis, role in op.attributes["placements"] if role is not None)
    if missing := used - mesh.keys():
        raise ValueError(
            f"the model is sharded on {graph.mesh}, and {mesh} has no axis {min(missing)!r}. Leave "
            "the mesh out, or use the model's names for its axes."
        )
    return mesh


def _closest(key: str, graph: Graph) -> list[str]:
    return get_close_matches(key, graph.sources, cutoff=0)
