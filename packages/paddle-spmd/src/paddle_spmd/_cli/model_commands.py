"""The commands about a whole model: `explain`, `check` and `plan`."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import RenderableType

from paddle_spmd._cli import job, report, shell, units
from paddle_spmd._cli.html_report import render_page
from paddle_spmd._cli.refusal import refusing
from paddle_spmd._planning.files import check_writable, write_atomically
from paddle_spmd._planning.propagate import propagate
from paddle_spmd._planning.search import NoPlanError, search

Complete = Annotated[
    bool, typer.Option("--complete", help="Shard the weights that have no key, to suit the rest.")
]
Top = Annotated[int, typer.Option(min=0, help="How many rows of collectives to show.")]
Html = Annotated[Path | None, typer.Option(help="Also write a self-contained page.")]


def explain(
    model: job.Model,
    mesh: job.Devices = None,
    shardings: job.Shardings = None,
    inputs: job.Inputs = None,
    training: job.Training = False,
    dynamic: job.Dynamic = False,
    cluster: job.Hardware = None,
    links: job.Links = None,
    complete: Complete = False,
    top: Top = 12,
    html: Html = None,
    as_json: shell.JsonFlag = False,
) -> None:
    """Show the collectives, time and memory that some shardings lead to."""
    load = partial(job.load, model, mesh, shardings, inputs, training, dynamic, cluster, links)
    result = _predicted(model, load, complete, html)
    _show(result, partial(report.render_costs, top=top), html, as_json)


def check(
    model: job.Model,
    mesh: job.Devices = None,
    shardings: job.Shardings = None,
    inputs: job.Inputs = None,
    training: job.Training = False,
    dynamic: job.Dynamic = False,
    cluster: job.Hardware = None,
    links: job.Links = None,
    complete: Complete = False,
    html: Html = None,
    as_json: shell.JsonFlag = False,
) -> None:
    """Find where Paddle will compute a wrong result, or crash. Exits with 1 if it will."""
    load = partial(job.load, model, mesh, shardings, inputs, training, dynamic, cluster, links)
    result = _predicted(model, load, complete, html)
    _show(result, report.render_hazards, html, as_json)
    raise typer.Exit(bool(result["hazards"]))


def plan(
    model: job.Model,
    mesh: job.Devices = None,
    shardings: job.Shardings = None,
    inputs: job.Inputs = None,
    training: job.Training = False,
    dynamic: job.Dynamic = False,
    cluster: job.Hardware = None,
    links: job.Links = None,
    memory: Annotated[str | None, typer.Option(help="A device's limit, such as 80GiB.")] = None,
    time_limit: Annotated[float, typer.Option(min=0, help="The solver's seconds.")] = 600,
    output: Annotated[Path | None, typer.Option(help="Save the plan as JSON.")] = None,
    top: Top = 12,
    html: Html = None,
    as_json: shell.JsonFlag = False,
) -> None:
    """Find the fastest safe shardings that keep those of the file. Exits with 1 if none fits."""
    try:
        with refusing(but=NoPlanError), shell.progress() as announce:
            limit = None if memory is None else units.parse_size(memory)
            check_writable(*filter(None, (output, html)))
            asked = job.load(
                model, mesh, shardings, inputs, training, dynamic, cluster, links, announce
            )
            announce("Searching")
            best = search(
                asked.graph,
                asked.mesh,
                limit,
                pinned=asked.shardings,
                cluster=asked.cluster,
                dynamic=asked.dynamic,
                time_limit=time_limit,
            )
            if output:
                best.save(output)
    except NoPlanError as error:
        failure = {"error": str(error), "least_memory_bytes": error.least_memory_bytes}
        shell.emit(failure, report.render_failure, as_json=as_json)
        raise typer.Exit(1) from None
    _show(report.summarize(best, model), partial(report.render_plan, top=top), html, as_json)


def _predicted(
    model: str, load: Callable[[Callable[[str], None]], job.Job], complete: bool, html: Path | None
) -> report.Report:
    with refusing(), shell.progress() as announce:
        check_writable(*filter(None, [html]))
        asked = load(announce)
        predicted = propagate(
            asked.graph,
            asked.mesh,
            asked.annotations,
            cluster=asked.cluster,
            complete=complete,
            dynamic=asked.dynamic,
        )
        return report.summarize(predicted, model)


def _show(
    result: report.Report,
    render: Callable[[report.Report], Iterable[RenderableType]],
    html: Path | None,
    as_json: bool,
) -> None:
    if html:
        with refusing():
            write_atomically(html, render_page(result).encode(errors="replace"))
    shell.emit(result, render, as_json=as_json)
