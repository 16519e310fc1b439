"""The conventions that every command of the toolkit shares.

Results go to standard output, as a table or with `--json` as one JSON object. Progress and errors
go to standard error. The exit status is 0, 1 for a finding, or 2 for bad input.

The packages are independent, so each holds a copy of this file. A test keeps the copies equal.
"""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from typing import Annotated, Any, NoReturn

import typer
from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def make_app(name: str, summary: str) -> typer.Typer:
    """Create the command of the distribution `name`."""
    app = typer.Typer(
        name=name,
        help=summary,
        epilog=f"Example: {name} demo --json",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )

    def print_version(asked: bool) -> None:
        if asked:
            typer.echo(f"{name} {version(name)}")
            raise typer.Exit

    option = typer.Option("--version", help="Print the version.", callback=print_version)

    @app.callback()
    def options(_: Annotated[bool, option] = False) -> None:
        # The frameworks say these at import, about features that no command uses.
        warnings.filterwarnings("ignore", "No ccache found|Failed to initialize NumPy")

    return app


def refuse(message: object) -> NoReturn:
    """Stop for a user's mistake, without a traceback."""
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(2)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yield a function that announces a stage: a spinner on a terminal, otherwise a line."""
    output = console(stderr=True)
    if not output.is_terminal:
        yield output.print
        return
    with output.status("") as status:
        yield lambda stage: status.update(output.render_str(stage))


def table(title: str, headers: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    """Build a table. A header that starts with `>` is aligned right, for numbers."""
    columns = [
        Column(name.lstrip(">"), justify="right" if name[:1] == ">" else "left", overflow="fold")
        for name in headers
    ]
    result = Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD)
    result.min_width = len(title)
    for row in rows:
        result.add_row(*map(str, row))
    return result


def emit(
    result: Mapping[str, Any],
    render: Callable[[Any], Iterable[RenderableType]],
    *,
    as_json: bool,
) -> None:
    """Print a command's result: as JSON, or as whatever `render` makes of it."""
    if as_json:
        typer.echo(json.dumps(result, indent=2, allow_nan=False))
        return
    output = console()
    for part in render(result):
        output.print(part)


def console(*, stderr: bool = False) -> Console:
    # Paths such as `cache[bold]` are text, never markup.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
