"""Turns the options that `explain`, `check` and `plan` share into a graph, a mesh and shardings."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from paddle_spmd._cli import models, parsing, shardings_file, shell
from paddle_spmd._cli.options import ModelOptions
from paddle_spmd._graph import Graph
from paddle_spmd._planning.annotations import Annotations
from paddle_spmd._planning.cluster import Cluster, Link, find_link
from paddle_spmd._planning.plan import Plan
from paddle_spmd._planning.plan_file import is_plan
from paddle_spmd._sharding import Mesh


class Job(NamedTuple):
    """What a command is asked about."""

    graph: Graph
    mesh: Mesh
    shardings: Annotations
    """The shardings in the `--shardings` file."""
    cluster: Cluster
    dynamic: bool
    saved: Plan | None

    @property
    def annotations(self) -> Annotations:
        """A saved plan's shardings, overridden by those of the file."""
        saved = self.saved.shardings if self.saved else {}
        kept = {name: spec for name, spec in saved.items() if name not in self.shardings}
        return {**kept, **self.shardings}


def load(options: ModelOptions, announce: Callable[[str], None]) -> Job:
    """Check the options, and only then trace the model. A saved plan supplies missing options."""
    path = shell.expand_path(options.model)
    saved = Plan.load(path) if is_plan(path) else None
    mesh = saved.mesh if saved else None
    if options.mesh is not None:
        mesh = parsing.mesh(options.mesh)
    if saved and not options.cluster:
        cluster = saved.cluster
    else:
        cluster = Cluster.preset(options.cluster or "default")
    cluster = replace(cluster, links={**cluster.links, **dict(map(_link, options.links or ()))})

    def checked_shardings(mesh: Mesh) -> Annotations:
        cluster.check(mesh)
        if options.shardings is None:
            return {}
        return shardings_file.read(shell.expand_path(options.shardings), mesh)

    shardings = {} if mesh is None else checked_shardings(mesh)
    if saved:
        if options.inputs or (options.training and not saved.graph.training):
            raise ValueError(
                f"{options.model} holds its own graph. To change that, name the model."
            )
        graph, dynamic = saved.graph, options.dynamic or saved.dynamic
    else:
        announce(f"Tracing {shell.escape(options.model)}")
        graph = models.graph_of(options.model, options.inputs or (), training=options.training)
        dynamic = options.dynamic
    if mesh is None:
        if (mesh := graph.mesh) is None:
            raise ValueError(
                "the model has no placements of its own, so name the devices, as --mesh dp=2,mp=4"
            )
        shardings = checked_shardings(mesh)
    return Job(
        graph=graph, mesh=mesh, shardings=shardings, cluster=cluster, dynamic=dynamic, saved=saved
    )


def _link(text: str) -> tuple[str, Link]:
    axis, equals, name = text.partition("=")
    if not equals:
        raise ValueError(f"a link is AXIS=LINK, such as dp=infiniband400, not {text!r}")
    return axis.strip(), find_link(name.strip())
