"""The `paddle-comm` command. Paddle is imported only by the ranks that a subcommand starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from paddle_comm import _frameworks
from paddle_comm._cli import bench, doctor, plot, shell
from paddle_comm._errors import CommError
from paddle_comm._trial.launch import RankError

app = shell.make_app("paddle-comm", "Fast, checked tensor-parallel collectives for Paddle.")

Ranks = Annotated[int, typer.Option("--ranks", "-n", min=2, max=64, help="Ranks to start.")]


@app.command("demo", epilog="Example: paddle-comm demo --json")
def run_demo(as_json: shell.JsonFlag = False) -> None:
    """All-reduce between two processes through shared memory, timed beside Paddle's gloo."""
    with _running_ranks("Timing all-reduces on two ranks"):
        result = bench.run(2, bench.parse_sizes(bench.DEFAULT_SIZES), with_mpi=False)
    shell.emit(result, bench.render, as_json=as_json)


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
    """Report which backend collectives use, and why. Under Paddle's launcher, check that job."""
    with _running_ranks("Creating a communicator"):
        result = doctor.run(ranks)
    if result is not None:
        shell.emit(result, doctor.render, as_json=as_json)
        raise typer.Exit(1 if result["findings"] else 0)


@contextmanager
def _running_ranks(stage: str) -> Iterator[None]:
    """Announce a stage that starts ranks, and report its failure without a traceback."""
    try:
        _frameworks.require("paddle")
        with shell.progress() as announce:
            announce(stage)
            yield
    except (RankError, CommError, ModuleNotFoundError, ValueError) as error:
        shell.refuse(error)
