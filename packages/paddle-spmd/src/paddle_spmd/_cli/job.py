"""What `explain`, `check` and `plan` are asked about, from the options that they share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from paddle_spmd._cli import models, parsing, shardings_file
from paddle_spmd._graph import Graph
from paddle_spmd._planning.annotations import Annotations
from paddle_spmd._planning.cluster import LINKS, PRESETS, Cluster, Link, find_link
from paddle_spmd._planning.plan import Plan
from paddle_spmd._planning.plan_file import is_plan
from paddle_spmd._sharding import Mesh

Model = Annotated[
    str,
    typer.Argument(
        help="MODULE:FACTORY, FILE.py:FACTORY, a model saved by jit.save, or a saved plan. The "
        "factory returns a layer, or a layer and its list of InputSpec."
    ),
]
Devices = Annotated[str | None, typer.Option("--mesh", help="The devices, such as dp=2,mp=4.")]
Shardings = Annotated[
    Path | None,
    typer.Option("--shardings", help='A TOML file with lines such as "*.q.weight" = ["-", "mp"].'),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", help="Such as ids=8x1024:int64, or none. Give one for each argument."),
]
Training = Annotated[bool, typer.Option("--training", help="Add the backward pass and AdamW.")]
Dynamic = Annotated[bool, typer.Option("--dynamic", help="Model dynamic mode, not to_static.")]
Hardware = Annotated[str | None, typer.Option("--cluster", help=f"One of {', '.join(PRESETS)}.")]
Links = Annotated[
    list[str] | None,
    typer.Option("--link", help=f"AXIS=LINK, where the link is one of {', '.join(LINKS)}."),
]


class Job(NamedTuple):
    graph: Graph
    mesh: Mesh
    shardings: Annotations
    """Those of the file."""
    cluster: Cluster
    dynamic: bool
    saved: Plan | None

    @property
    def annotations(self) -> Annotations:
        """The file's shardings, over those of a saved plan."""
        kept = self.saved.shardings.items() if self.saved else ()
        return {**{k: spec for k, spec in kept if k not in self.shardings}, **self.shardings}


def load(
    model: str,
    mesh: str | None,
    shardings: Path | None,
    inputs: Sequence[str] | None,
    training: bool,
    dynamic: bool,
    cluster: str | None,
    links: Sequence[str] | None,
    announce: Callable[[str], None],
) -> Job:
    """A saved plan supplies what is not given. All else is checked before the model is traced."""
    path = Path(model).expanduser()
    saved = Plan.load(path) if is_plan(path) else None
    if mesh is not None:
        devices = parsing.mesh(mesh)
    elif saved:
        devices = saved.mesh
    else:
        raise ValueError("name the devices, as --mesh dp=2,mp=4")
    hardware = saved.cluster if saved and not cluster else Cluster.preset(cluster or "default")
    hardware = replace(hardware, links={**hardware.links, **dict(map(_link, links or ()))})
    hardware.check(devices)
    specs = shardings_file.read(shardings, devices) if shardings else {}
    if saved:
        if inputs or (training and not saved.graph.training):
            raise ValueError(f"{model} holds its own graph. To change that, name the model.")
        return Job(saved.graph, devices, specs, hardware, dynamic or saved.dynamic, saved)
    announce(f"Tracing {model}")
    graph = models.graph_of(model, inputs or (), training=training)
    return Job(graph, devices, specs, hardware, dynamic, None)


def _link(text: str) -> tuple[str, Link]:
    axis, equals, name = text.partition("=")
    if not equals:
        raise ValueError(f"a link is AXIS=LINK, such as dp=infiniband400, not {text!r}")
    return axis.strip(), find_link(name.strip())
