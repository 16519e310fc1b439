"""The arguments and options of `explain`, `check` and `plan`.

Paths are taken as text, since `Path` would drop the `./` that keeps `./~name` from being expanded.
"""

from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from paddle_spmd._cli import shell
from paddle_spmd._cli.refusal import refusing
from paddle_spmd._planning.cluster import LINKS, PRESETS
from paddle_spmd._planning.files import check_writable

Model = Annotated[
    str,
    typer.Argument(
        help="MODULE:FACTORY, FILE.py:FACTORY, a model saved by jit.save, or a saved plan. The "
        "factory returns a layer, or a layer and its list or dict of InputSpec."
    ),
]
Devices = Annotated[
    str | None,
    typer.Option("--mesh", help="The devices, such as dp=2,mp=4. By default, the model's own."),
]
Shardings = Annotated[
    str | None,
    typer.Option(
        "--shardings",
        metavar="FILE",
        help='A TOML file with lines such as "*.q.weight" = ["-", "mp"].',
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        help="Such as ids=8x1024:int64, or none. Give one for each argument. They are passed by "
        "keyword if forward has all of their names.",
    ),
]
Training = Annotated[bool, typer.Option("--training", help="Add the backward pass and AdamW.")]
Dynamic = Annotated[bool, typer.Option("--dynamic", help="Model dynamic mode, not to_static.")]
Hardware = Annotated[str | None, typer.Option("--cluster", help=f"One of {', '.join(PRESETS)}.")]
Links = Annotated[
    list[str] | None,
    typer.Option("--link", help=f"AXIS=LINK, where the link is one of {', '.join(LINKS)}."),
]
Complete = Annotated[
    bool, typer.Option("--complete", help="Shard the weights that have no key, to suit the rest.")
]
Top = Annotated[int, typer.Option(min=0, help="How many rows of collectives to show.")]
Html = Annotated[str | None, typer.Option(metavar="FILE", help="Also write a self-contained page.")]
Memory = Annotated[str | None, typer.Option(help="A device's limit, such as 80GiB.")]
TimeLimit = Annotated[float, typer.Option(min=0, help="The search's time limit, in seconds.")]
Output = Annotated[str | None, typer.Option(metavar="FILE", help="Save the plan as JSON.")]


class ModelOptions(NamedTuple):
    """The options that all three commands share, as they were typed."""

    model: str
    mesh: str | None
    shardings: str | None
    inputs: list[str] | None
    training: bool
    dynamic: bool
    cluster: str | None
    links: list[str] | None


def output_path(text: str | None) -> Path | None:
    """Expand and check a path to write to, before any slow work starts."""
    if text is None:
        return None
    path = shell.expand_path(text)
    with refusing():
        check_writable(path)
    return path
