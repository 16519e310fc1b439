"""The commands about a whole model: `explain`, `check` and `plan`.

Their work is imported inside the functions, so that `--help` stays fast.
"""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import typer
from rich.console import RenderableType

from paddle_spmd._cli import options, shell, units
from paddle_spmd._cli.refusal import refusing
from paddle_spmd._planning.files import write_atomically


def explain(
    model: options.Model,
    mesh: options.Devices = None,
    shardings: options.Shardings = None,
    inputs: options.Inputs = None,
    training: options.Training = False,
    dynamic: options.Dynamic = False,
    cluster: options.Hardware = None,
    links: options.Links = None,
    complete: options.Complete = False,
    top: options.Top = 12,
    html: options.Html = None,
    as_json: shell.JsonFlag = False,
) -> None:
    """Show the collectives, time and memory that some shardings lead to."""
    from paddle_spmd._cli import report

    asked = options.ModelOptions(
        model=model,
        mesh=mesh,
        shardings=shardings,
        inputs=inputs,
        training=training,
        dynamic=dynamic,
        cluster=cluster,
        links=links,
    )
    page = options.output_path(html)
    result = _predict(asked, complete=complete)
    _show(result, partial(report.render_costs, top=top), page, as_json=as_json)


def check(
    model: options.Model,
    mesh: options.Devices = None,
    shardings: options.Shardings = None,
    inputs: options.Inputs = None,
    training: options.Training = False,
    dynamic: options.Dynamic = False,
    cluster: options.Hardware = None,
    links: options.Links = None,
    complete: options.Complete = False,
    html: options.Html = None,
    as_json: shell.JsonFlag = False,
) -> None:
    """Find where Paddle will compute a wrong result, or crash. Exits with 1 if it will."""
    from paddle_spmd._cli import report

    asked = options.ModelOptions(
        model=model,
        mesh=mesh,
        shardings=shardings,
        inputs=inputs,
        training=training,
        dynamic=dynamic,
        cluster=cluster,
        links=links,
    )
    page = options.output_path(html)
    result = _predict(asked, complete=complete)
    _show(result, report.render_hazards, page, as_json=as_json)
    if result["hazards"]:
        raise typer.Exit(1)


def plan(
    model: options.Model,
    mesh: options.Devices = None,
    shardings: options.Shardings = None,
    inputs: options.Inputs = None,
    training: options.Training = False,
    dynamic: options.Dynamic = False,
    cluster: options.Hardware = None,
    links: options.Links = None,
    memory: options.Memory = None,
    time_limit: options.TimeLimit = 600,
    output: options.Output = None,
    top: options.Top = 12,
    html: options.Html = None,
    as_json: shell.JsonFlag = False,
) -> None:
    """Find the fastest safe shardings that keep those of the file. Exits with 1 if none fits."""
    from paddle_spmd._cli import job, report
    from paddle_spmd._planning.search import NoPlanError, search

    asked = options.ModelOptions(
        model=model,
        mesh=mesh,
        shardings=shardings,
        inputs=inputs,
        training=training,
        dynamic=dynamic,
        cluster=cluster,
        links=links,
    )
    plan_path, page = options.output_path(output), options.output_path(html)
    try:
        with refusing(but=NoPlanError), shell.progress() as announce:
            limit = None if memory is None else units.parse_size(memory)
            loaded = job.load(asked, announce)
            announce("Searching")
            best = search(
                loaded.graph,
                loaded.mesh,
                limit,
                pinned=loaded.shardings,
                cluster=loaded.cluster,
                dynamic=loaded.dynamic,
                time_limit=time_limit,
                progress=announce,
            )
            if plan_path:
                best.save(plan_path)
            result = report.summarize(best, model)
    except NoPlanError as error:
        failure = {"error": str(error), "least_memory_bytes": error.least_memory_bytes}
        shell.emit(failure, report.render_failure, as_json=as_json)
        raise typer.Exit(1) from None
    _show(result, partial(report.render_plan, top=top), page, as_json=as_json)


def _predict(asked: options.ModelOptions, *, complete: bool) -> dict[str, Any]:
    from paddle_spmd._cli import job, report
    from paddle_spmd._planning.propagate import propagate

    with refusing(), shell.progress() as announce:
        loaded = job.load(asked, announce)
        predicted = propagate(
            loaded.graph,
            loaded.mesh,
            loaded.annotations,
            cluster=loaded.cluster,
            complete=complete,
            dynamic=loaded.dynamic,
        )
        return report.summarize(predicted, asked.model)


def _show(
    result: dict[str, Any],
    render: Callable[[dict[str, Any]], Iterable[RenderableType]],
    page: Path | None,
    *,
    as_json: bool,
) -> None:
    from paddle_spmd._cli.html_report import render_page

    if page:
        with refusing():
            write_atomically(page, render_page(result).encode(errors="replace"))
    shell.emit(result, render, as_json=as_json)
