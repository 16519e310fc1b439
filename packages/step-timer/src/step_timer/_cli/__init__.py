"""The `step-timer` command.

This module only parses arguments. Each subcommand imports its work when it runs, so that `--help`
loads neither NumPy nor a framework.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from step_timer import _auto, _frameworks
from step_timer._cli import launch, shell
from step_timer._cli.workloads import Framework
from step_timer._errors import LogError
from step_timer._events.flops import Flops
from step_timer._events.settings import HANG_SECONDS

app = shell.make_app("step-timer", "Tell where training time goes, in PyTorch or Paddle.")

# Paths arrive as `str`, since `Path` would drop the `./` that makes `./~name` a literal name.
Folder = Annotated[str, typer.Argument(metavar="DIR", help="A folder of logs.")]
FlopsPerStep = Annotated[float | None, typer.Option(help="The FLOPs of one rank's step, for MFU.")]
FlopsPerToken = Annotated[
    float | None, typer.Option(help="Or the FLOPs of each token, padding included.")
]
PeakFlops = Annotated[float | None, typer.Option(help="One device's peak, in FLOPs a second.")]


@app.command(
    "run",
    epilog="Example: step-timer run --out logs torchrun --nproc-per-node 8 train.py",
    context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True},
)
def run_program(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PROGRAM [ARGS]...", help="A script, or a command such as torchrun."
        ),
    ] = None,
    out: Annotated[
        str, typer.Option(metavar="DIR", help="The folder for the logs.")
    ] = _auto.DEFAULT_FOLDER,
    is_module: Annotated[bool, typer.Option("-m", help="PROGRAM is a module.")] = False,
    flops_per_step: FlopsPerStep = None,
    flops_per_token: FlopsPerToken = None,
    peak_flops: PeakFlops = None,
    hang_after: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", help="Say that the job hangs after this long without progress."
        ),
    ] = HANG_SECONDS,
) -> None:
    """Time an unedited program, then report on standard error. Exits as the program does."""
    from step_timer._cli import supervise

    command = launch.command_for(words or [], is_module)
    flops = _flops(flops_per_step, flops_per_token, peak_flops)
    try:
        _auto.check_hang_after(hang_after)
    except ValueError as error:
        shell.refuse(str(error).replace("hang_after", "--hang-after"))
    typed = ["-m", *(words or [])] if is_module else words or []
    launch.exit_as(supervise.run(command, typed, _path(out).absolute(), flops, hang_after))


@app.command("report", epilog="Example: step-timer report logs --html report.html")
def run_report(
    folder: Folder,
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write an offline page.")
    ] = None,
    trace: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write a trace for Perfetto.")
    ] = None,
    trace_steps: Annotated[
        str | None, typer.Option(metavar="FIRST:LAST", help="The steps to trace.")
    ] = None,
    flops_per_step: FlopsPerStep = None,
    flops_per_token: FlopsPerToken = None,
    peak_flops: PeakFlops = None,
    as_json: shell.JsonFlag = False,
) -> None:
    """Say what cost a run time, and what to do about it. The run may be under way, or killed."""
    from step_timer._cli import reports

    flops = _flops(flops_per_step, flops_per_token, peak_flops)
    steps = None if trace_steps is None else _steps(trace_steps)
    with _refuse_log_errors():
        result = reports.make(
            _path(folder),
            flops,
            html=None if html is None else _path(html),
            trace_file=None if trace is None else _path(trace),
            steps=steps,
        )
    shell.emit(result, reports.render, as_json=as_json)


@app.command("watch", epilog="Example: step-timer watch logs")
def run_watch(
    folder: Folder,
    interval: Annotated[
        float, typer.Option(min=0.1, max=3600, help="Seconds between updates.")
    ] = 2.0,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print each report as a line of JSON.")
    ] = False,
) -> None:
    """Show the report as it changes, until the run ends or you press Ctrl-C."""
    from step_timer._cli import watch

    if math.isnan(interval):  # it passes the check of the range
        shell.refuse("--interval takes a number of seconds, not nan.")
    updates = watch.follow(_path(folder), interval)
    with suppress(KeyboardInterrupt):
        if as_json:
            watch.print_json_lines(updates)
        else:
            watch.show(updates)


@app.command("compare", epilog="Example: step-timer compare main-logs branch-logs --fail-above 5%")
def run_compare(
    before: Annotated[str, typer.Argument(metavar="A", help="The baseline's logs.")],
    after: Annotated[str, typer.Argument(metavar="B", help="The logs to judge.")],
    fail_above: Annotated[
        str | None,
        typer.Option(
            metavar="PERCENT", help="Exit 1 if B is slower by more than this, beyond the noise."
        ),
    ] = None,
    as_json: shell.JsonFlag = False,
) -> None:
    """Compare two runs' step times, with a confidence interval."""
    from step_timer._cli import reports

    limit = None if fail_above is None else _fraction(fail_above)
    with _refuse_log_errors():
        result = reports.compare(_path(before), _path(after), limit)
    shell.emit(result, reports.render_comparison, as_json=as_json)
    if result["verdict"] == "fail":
        raise typer.Exit(1)


@app.command("demo", epilog="Example: step-timer demo --framework torch --steps 50")
def run_demo(
    framework: Annotated[
        Framework | None,
        typer.Option(help="What to train with.", show_default="the first that is installed"),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, max=1000, help="Steps to time.")] = 30,
    as_json: shell.JsonFlag = False,
) -> None:
    """Train a small model with a slow loader, and report the line on which it waits."""
    from step_timer._cli import demo

    installed = [name for name in Framework if name is Framework.PYTHON or find_spec(name)]
    framework = framework or installed[0]
    if framework is not Framework.PYTHON:
        try:
            _frameworks.require(framework)
        except ModuleNotFoundError as error:
            shell.refuse(f"{error}\nOr choose from: {', '.join(installed)}.")
    with _refuse_log_errors(), shell.progress() as announce:
        result = demo.run(framework, steps, announce)
    shell.emit(result, demo.render, as_json=as_json)


@contextmanager
def _refuse_log_errors() -> Iterator[None]:
    try:
        yield
    except LogError as error:
        shell.refuse(shell.escape(error))


def _path(text: str) -> Path:
    path = shell.expand_path(text)
    # A `~` that is still there is part of a file's name, and must not be expanded again.
    return path.absolute() if str(path).startswith("~") else path


def _flops(per_step: float | None, per_token: float | None, peak: float | None) -> Flops:
    try:
        return Flops.validated(per_step, per_token, peak)
    except ValueError as error:
        # The message names Python arguments, such as `peak_flops`. Spell them as options.
        shell.refuse(re.sub(r"\w+_\w+", lambda name: "--" + name[0].replace("_", "-"), str(error)))


def _steps(text: str) -> range:
    match = re.fullmatch(r"\s*(\d{1,12})\s*[:-]\s*(\d{1,12})\s*", text)
    if not match or int(match[1]) > int(match[2]) or not int(match[2]):
        shell.refuse(f"--trace-steps takes the first and last step, as in 100:200, not {text!r}.")
    return range(max(int(match[1]) - 1, 0), int(match[2]))


def _fraction(text: str) -> float:
    match = re.fullmatch(r"\s*\+?(\d{1,6}(?:[.,]\d*)?|\.\d+)\s*(%?)\s*", text)
    percent = float(match[1].replace(",", ".")) if match else None
    if match is None or percent is None or (0 < percent < 1 and not match[2]):  # 0.05 is ambiguous
        shell.refuse(f"--fail-above takes a percentage, such as 5% or 0.5%, not {text!r}.")
    return percent / 100
