"""The `watch` command, which reports again whenever a run's logs grow."""

import json
import select
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from step_timer._analysis import job, summary
from step_timer._cli import reports, shell
from step_timer._errors import LogError
from step_timer._runs import selection
from step_timer._views.text import Report

_IDLE_TO_BUSY_RATIO = 4
"""A large run is read less often, so that watching takes only a fraction of a core."""
_CLOSED_PIPE = 141

Update = Report | str
"""A report, or a line that says why there is none yet."""


def follow(folder: Path, interval: float) -> Iterator[Update]:
    """Yield an update whenever the logs change, until the run ends."""
    previous: object = None
    while True:
        started = time.monotonic()
        try:
            run = selection.find(folder)
            state = run.is_over, [(log.path, log.ended, log.is_closed) for log in run.logs]
            if state != previous:
                previous = state
                report = summary.summarize(job.aggregate(run))
                yield report
                if run.is_over:
                    return
        except LogError as error:
            if previous != str(error):
                previous = str(error)
                yield f"Waiting: {shell.escape(error)}"
        _wait(max(interval, _IDLE_TO_BUSY_RATIO * (time.monotonic() - started)))


def _wait(seconds: float) -> None:
    """Sleep, but exit if the output's reader goes away. An idle run causes no write to fail."""
    try:
        poller = select.poll()
        poller.register(sys.stdout.fileno(), 0)  # errors and hang-ups are always reported
    except (AttributeError, OSError, ValueError):  # the output is not a file
        time.sleep(seconds)
        return
    if poller.poll(1000 * seconds):
        raise typer.Exit(_CLOSED_PIPE)


def print_json_lines(updates: Iterator[Update]) -> None:
    for update in updates:
        if isinstance(update, str):
            shell.echo(update, err=True)
        else:
            shell.echo(json.dumps(update))


def show(updates: Iterator[Update]) -> None:
    """Redraw the report in place on a terminal, and otherwise print each update."""
    output = shell.console()
    if not output.is_terminal:
        for update in updates:
            output.print(_render(update), "")
        return
    with Live(console=output, auto_refresh=False) as live:
        for update in updates:
            live.update(_render(update), refresh=True)


def _render(update: Update) -> RenderableType:
    return Text(update) if isinstance(update, str) else Group(*reports.render(update))
