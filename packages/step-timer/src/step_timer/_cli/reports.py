"""The work of `report`, `watch` and `compare`, and how their results are shown."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.text import Text

from step_timer._analysis import job, logs, summary
from step_timer._cli import shell
from step_timer._errors import LogError
from step_timer._events.flops import Flops
from step_timer._views import files, page, text, trace


def make(
    folder: Path, flops: Flops, html: Path | None, trace_file: Path | None, steps: range | None
) -> text.Report:
    folded = job.aggregate(logs.find(folder))
    report = summary.summarize(folded, flops)
    if html:
        _write(html, [page.render(folded, report)])
    if trace_file:
        most = max(trace.DEFAULT_RANK_STEPS // len(folded.ranks), 1)
        if steps is None and folded.length > most:
            report["warnings"].append(
                f"The trace has the first {most:,} steps. Choose others with --trace-steps."
            )
        _write(trace_file, trace.events(folded.run, steps or range(most)))
    return report


def _write(path: Path, parts: Any) -> None:
    try:
        files.write_atomically(path.expanduser(), parts)
    except OSError as error:
        shell.refuse(f"cannot write {path}: {error.strerror}.")


def render(report: text.Report) -> Iterator[RenderableType]:
    for number, finding in enumerate(report["findings"], 1):
        yield Text(f"{number}. {text.cost(finding)}", "bold")
        lines = map(text.printable, (finding["summary"], finding["advice"]))
        yield Padding(Text("\n".join(lines)), (0, 0, 1, 3), expand=False)
    if not report["findings"]:
        yield Text("No findings.\n", "bold")
    yield shell.table(text.headline(report), *text.table(report))
    yield from map(Text, text.rates(report))
    for warning in report["warnings"]:
        yield Text(f"warning: {text.printable(warning)}", "yellow")


def after_run(folder: Path, launched: float) -> None:
    """Whatever happens here, the program's exit status stands."""
    output = shell.console(stderr=True)
    try:
        run = logs.find(folder)
        if all(log.opened < launched for log in run.logs):
            raise LogError("the program made no optimizer step, or could not write its log.")
        output.print(Group("", *render(summary.summarize(job.aggregate(run)))))
    except Exception as error:
        output.print(f"step-timer: no report: {error}", soft_wrap=True)


def follow(folder: Path, interval: float) -> Iterator[text.Report | str]:
    """A report whenever there is news, until the run ends. Before that, why there is none."""
    previous: object = None
    while True:
        started = time.monotonic()
        try:
            run = logs.find(folder)
            if (state := [(log.path, log.ended, log.is_closed) for log in run.logs]) != previous:
                previous = state
                yield (report := summary.summarize(job.aggregate(run)))
                if report["finished"]:
                    return
        except LogError as error:
            if previous != str(error):
                yield f"Waiting: {(previous := str(error))}"
        # A large run is read less often, so that watching takes a fraction of a core.
        time.sleep(max(interval, 4 * (time.monotonic() - started)))


def show(updates: Iterator[text.Report | str]) -> None:
    output = shell.console()
    views = (Text(news) if isinstance(news, str) else Group(*render(news)) for news in updates)
    if not output.is_terminal:
        for view in views:
            output.print(view, "")
        return
    with Live(console=output, auto_refresh=False) as live:
        for view in views:
            live.update(view, refresh=True)


def render_comparison(result: dict[str, Any]) -> Iterator[RenderableType]:
    low, high = result["interval"]
    yield f"Step time: {result['change']:+.1%} ({low:+.1%} to {high:+.1%}, at 95% confidence)."
    if result["verdict"]:
        limit = f"the limit of {100 * result['limit']:g}%"
        yield {
            "fail": f"Failed: that is above {limit}.",
            "pass": f"Passed: that is within {limit}.",
            "inconclusive": f"Not failed, but too noisy to judge against {limit}. Run for longer.",
        }[result["verdict"]]
    rows = [*result["phases"].items(), ("whole step", [result["before_ms"], result["after_ms"]])]
    yield shell.table(
        "\nMean ms a step, after warm-up",
        ["phase", ">before", ">after", ">change"],
        (
            [
                text.printable(name),
                *("" if ms is None else f"{ms:.2f}" for ms in (old, new)),
                f"{(new or 0) - (old or 0):+.2f}",
            ]
            for name, (old, new) in rows
        ),
    )
    yield from (f"warning: {warning}" for warning in result["warnings"])
