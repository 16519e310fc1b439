"""Reports a transfer's progress, to a callback or as a bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

Progress = bool | Callable[[int, int], object] | None


@contextmanager
def reporting(progress: Progress, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts further bytes as done."""
    if progress is None:
        progress = sys.stderr is not None and sys.stderr.isatty()
    with ExitStack() as stack:
        report: Callable[[int, int], object] | None = None
        if callable(progress):
            report = progress
        elif progress:
            report = stack.enter_context(_bar(total))
        done = 0

        def advance(size: int) -> None:
            nonlocal done
            done += size
            if report:
                report(done, total)

        yield advance


@contextmanager
def _bar(total: int) -> Iterator[Callable[[int, int], object]]:
    """Draw a bar on standard error. It shows only byte counts, and no text from the source."""
    from rich import progress as rich  # slow to import, and rarely needed
    from rich.console import Console

    columns = rich.BarColumn(), rich.DownloadColumn(), rich.TransferSpeedColumn()
    with rich.Progress(
        "Pulling",
        *columns,
        console=Console(stderr=True),
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, _: bar.update(task, completed=done)
