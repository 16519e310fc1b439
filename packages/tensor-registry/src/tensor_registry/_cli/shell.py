"""The conventions that every command of the toolkit shares.

Results go to standard output, as a table or with `--json` as one JSON object. Progress and errors
go to standard error. Control characters in either are printed as text, such as `\\x1b`.

The exit status is 0 for a pass and 1 for a finding, so a command that could not finish never exits
with either. It exits 141 if the reader of its output has gone, and 2 for any other cause.

The packages are independent, so each holds a copy of this file. A test keeps the copies equal.
"""

import json
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, NoReturn, TextIO, cast

import typer
from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.table import Column, Table
from rich.text import Text
from typer.core import TyperGroup

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]

_FAILED = 2
_CLOSED_PIPE = 141  # what a shell reports for a program that SIGPIPE ended

# Control characters, line separators, marks that reorder text, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def make_app(name: str, summary: str) -> typer.Typer:
    """Create the command of the distribution `name`."""
    app = typer.Typer(
        name=name,
        cls=_Program,
        help=summary,
        epilog=f"Example: {name} demo --json",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )

    def print_version(asked: bool) -> None:
        if asked:
            echo(f"{name} {version(name)}")
            raise typer.Exit

    option = typer.Option("--version", help="Print the version.", callback=print_version)

    @app.callback()
    def options(_: Annotated[bool, option] = False) -> None:
        # The frameworks say these at import, about features that no command uses.
        warnings.filterwarnings("ignore", "No ccache found|Failed to initialize NumPy")

    return app


def refuse(message: object) -> NoReturn:
    """Stop with an error message, and without a traceback."""
    echo(f"error: {message}", err=True)
    raise typer.Exit(_FAILED)


def expand_path(text: str | os.PathLike[str]) -> Path:
    """Expand `~` in a path that a user typed. Refuse a `~name` that is neither user nor file."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises for an unknown user)
    if os.fspath(text).startswith("~") and not os.path.lexists(path.parts[0]):
        typed = os.fspath(text)
        refuse(
            f"{typed} is in the home folder of a user {path.parts[0][1:]}, who does not exist. "
            f"Write ~/{typed[1:]} for your own home folder, or ./{typed} for the current folder."
        )
    return path


def escape(text: object) -> str:
    """Return one line of text that a terminal shows and does not obey."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def _escape_lines(text: object) -> str:
    return "\n".join(map(escape, str(text).split("\n")))


def echo(text: object, *, err: bool = False) -> None:
    """Print lines without wrapping them, to standard output or with `err` to standard error."""
    print(_escape_lines(text), file=sys.stderr if err else sys.stdout, flush=True)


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
        echo(json.dumps(result, indent=2, allow_nan=False))
        return
    output = console()
    for part in render(result):
        output.print(part)


def console(*, stderr: bool = False) -> Console:
    """Return a console for which `cache[bold]` is text, as are control characters."""
    return _TextConsole(stderr=stderr, markup=False, emoji=False, highlight=False)


class _TextConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        # Strings are escaped before the layout, so that columns still line up.
        return super().render_str(_escape_lines(text), **options)

    def render(
        self, renderable: RenderableType, options: ConsoleOptions | None = None
    ) -> Iterable[Segment]:
        # This covers the rest, such as a `Text`. Colours and cursor moves are not segments' text.
        for text, style, control in super().render(renderable, options):
            yield Segment(text if control else _escape_lines(text), style, control)


class _Program(TyperGroup):
    """The root command. It keeps a failure from exiting as a pass or a finding."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for command in self.commands.values():
            if command.callback:
                command.callback = _reporting_failures()(command.callback)

    def main(self, *args: Any, **kwargs: Any) -> Any:
        with redirect_stderr(cast(TextIO, _Stream(sys.stderr, is_required=False))):
            try:
                with redirect_stdout(cast(TextIO, _Stream(sys.stdout, is_required=True))):
                    try:
                        return super().main(*args, **kwargs)
                    finally:
                        sys.stdout.flush()
            except _OutputError as error:
                if isinstance(error.__cause__, BrokenPipeError):
                    sys.exit(_CLOSED_PIPE)
                echo(f"error: cannot write to standard output: {error}.", err=True)
                sys.exit(_FAILED)


@contextmanager
def _reporting_failures() -> Iterator[None]:
    """Wrap a subcommand, which sets its own status only by `typer.Exit`."""
    plain_format = warnings.formatwarning
    warnings.formatwarning = lambda *args, **kwargs: _escape_lines(plain_format(*args, **kwargs))
    try:
        yield
    except (typer.Exit, typer.BadParameter):
        raise
    except SystemExit as stop:
        frames = traceback.extract_tb(stop.__traceback__)
        refuse(
            f"{frames[-1].filename}:{frames[-1].lineno} called sys.exit({stop.code!r}) before the "
            'command had finished. Put a script\'s own work under `if __name__ == "__main__":`.'
        )
    except OSError as error:
        refuse(error)
    except Exception:
        echo(traceback.format_exc(), err=True)
        refuse("the command failed unexpectedly. Please report the traceback above.")
    finally:
        warnings.formatwarning = plain_format


class _OutputError(BaseException):
    """Standard output failed. Typer and rich would turn the `OSError` into exit status 1."""


class _Stream:
    """A standard stream. A failed write raises `_OutputError` if required, or else is dropped."""

    def __init__(self, stream: TextIO | None, *, is_required: bool) -> None:
        self._stream = stream  # None if the program was started with it closed
        self._is_required = is_required

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._catching():
            if self._stream is None:
                raise OSError("it is closed")
            try:
                self._stream.write(text)
            except UnicodeEncodeError as error:
                encoding = self._stream.encoding or error.encoding
                self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._catching():
            if self._stream is not None:
                self._stream.flush()

    @contextmanager
    def _catching(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self._stream is not None:
                # Python flushes the stream again as it exits, and would then exit with 120.
                with suppress(OSError), Path(os.devnull).open("wb") as sink:
                    os.dup2(sink.fileno(), self._stream.fileno())
            if self._is_required:
                raise _OutputError(error.strerror or error) from error
