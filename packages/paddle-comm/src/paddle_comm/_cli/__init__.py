"""The `paddle-comm` command. Paddle is imported only by the ranks that a subcommand starts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Annotated

import typer

from paddle_comm import _frameworks
from paddle_comm._cli import bench, demo, doctor, plot, run, shell
from paddle_comm._errors import CommError
from paddle_comm._launcher.job import Job
from paddle_comm._launcher.launch import launch
from paddle_comm._trial.launch import RankError

app = shell.make_app("paddle-comm", "Fast, checked tensor-parallel collectives for Paddle.")

Ranks = Annotated[int, typer.Option("--ranks", "-n", min=2, max=64, help="Ranks to start.")]


@app.command(
    "run",
    epilog="Example: paddle-comm run --ranks 4 train.py --epochs 3",
    context_settings={"allow_interspersed_args": False},
)
def run_program(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="PROGRAM [ARGS]...", help="A Python script, and its own arguments."),
    ] = None,
    ranks: Annotated[
        int, typer.Option("--ranks", "-n", min=1, max=256, help="Ranks to start.")
    ] = 2,
    is_module: Annotated[bool, typer.Option("-m", help="PROGRAM is a module.")] = False,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="How long a rank waits for another.",
            show_default="PADDLE_PG_TIMEOUT, or 30 minutes",
        ),
    ] = None,
    threads: Annotated[
        int | None,
        typer.Option(min=1, help="Threads for each rank.", show_default="OMP_NUM_THREADS, or 1"),
    ] = None,
    grace: Annotated[
        float,
        typer.Option(metavar="SECONDS", help="After a failure, the time from SIGTERM to SIGKILL."),
    ] = 30,
    label: Annotated[bool, typer.Option("--label", help="Start each line with its rank.")] = False,
) -> None:
    """Run an unedited Paddle program on local ranks. Exits as the first rank to fail does."""
    arguments = run.python_arguments(words or [], is_module)
    if timeout is not None and not timeout > 0:
        shell.refuse(f"--timeout must be a positive number of seconds, not {timeout:g}.")
    if not 0 <= grace < inf:
        shell.refuse(f"--grace must be a finite number of seconds, 0 or more, not {grace:g}.")
    try:
        _frameworks.require("paddle")
    except ModuleNotFoundError as error:
        shell.refuse(error)
    job = Job(
        arguments=arguments,
        ranks=ranks,
        threads=threads,
        timeout=timeout,
        grace=grace,
        is_labelled=label,
    )
    run.exit_as(launch(job))


@app.command("demo", epilog="Example: paddle-comm demo --json")
def run_demo(as_json: shell.JsonFlag = False) -> None:
    """Train with an unedited fleet program on two ranks, and time its all-reduce beside gloo."""
    with _running_ranks("Running a fleet program on two ranks") as announce:
        result = demo.run(announce)
    shell.emit(result, demo.render, as_json=as_json)


@app.command("bench", epilog="Example: paddle-comm bench --sizes 4K,1M --plot speed.png")
def run_bench(
    ranks: Ranks = 2,
    sizes: Annotated[
        str, typer.Option(help="Bytes on each rank. K is 1,024.")
    ] = bench.DEFAULT_SIZES,
    plot_path: Annotated[
        str | None,
        typer.Option("--plot", metavar="PATH", help="Also draw a .png, .svg or .pdf file."),
    ] = None,
    as_json: shell.JsonFlag = False,
) -> None:
    """Time the all-reduce beside gloo, a memcpy, and Open MPI if it is installed."""
    image = None if plot_path is None else shell.expand_path(plot_path)
    try:
        parsed = bench.parse_sizes(sizes)
        if image is not None:
            plot.check(image)
    except (OSError, ValueError) as error:
        shell.refuse(error)
    with _running_ranks(f"Timing all-reduces on {ranks} ranks"):
        result = bench.run(ranks, parsed)
    try:
        if image is not None:
            plot.save(result, image)
    except OSError as error:
        shell.refuse(f"cannot write {image}: {error.strerror}")
    finally:
        shell.emit(result, bench.render, as_json=as_json)
    raise typer.Exit(0 if all(row["agrees"] for row in result["sizes"]) else 1)


@app.command("doctor", epilog="Example: paddle-comm doctor --ranks 4")
def run_doctor(ranks: Ranks = 2, as_json: shell.JsonFlag = False) -> None:
    """Report the backend and transport in effect, and why. Under a launcher, check that job."""
    with _running_ranks("Connecting the ranks"):
        result = doctor.run(ranks)
    if result is not None:
        shell.emit(result, doctor.render, as_json=as_json)
        raise typer.Exit(1 if result["findings"] else 0)


@contextmanager
def _running_ranks(stage: str) -> Iterator[Callable[[str], None]]:
    """Announce a stage that starts ranks, and report its failure without a traceback."""
    try:
        _frameworks.require("paddle")
        with shell.progress() as announce:
            announce(stage)
            yield announce
    except (RankError, CommError, ModuleNotFoundError, ValueError) as error:
        shell.refuse(error)
