"""The work of `report` and `compare`, and how a report is shown in a terminal."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from step_timer._analysis import comparison, job, logs, summary
from step_timer._cli import shell
from step_timer._errors import LogError
from step_timer._events.flops import Flops
from step_timer._views import files, page, text, trace


def make(
    folder: Path, flops: Flops, *, html: Path | None, trace_file: Path | None, steps: range | None
) -> text.Report:
    """Return the report, after writing the page and the trace if they were asked for."""
    aggregated = job.aggregate(logs.find(folder))
    report = summary.summarize(aggregated, flops)
    if html:
        _write(html, [page.render(aggregated, report)])
    if trace_file:
        limit = max(trace.DEFAULT_RANK_STEPS // len(aggregated.ranks), 1)
        if steps is None and aggregated.length > limit:
            report["warnings"].append(
                f"The trace has the first {limit:,} steps. Choose others with --trace-steps."
            )
        _write(trace_file, trace.events(aggregated.run, steps or range(limit)))
    return report


def _write(path: Path, parts: Iterable[str]) -> None:
    try:
        files.write_atomically(path, parts)
    except OSError as error:
        shell.refuse(f"cannot write {shell.escape(path)}: {error.strerror}.")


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


def print_after_run(folder: Path, launched: float) -> None:
    """Print the report on standard error. Raise `LogError` if no log is newer than the launch."""
    run = logs.find(folder)
    if all(log.opened < launched for log in run.logs):
        raise LogError("the program made no optimizer step, or could not write its log.")
    report = summary.summarize(job.aggregate(run))
    shell.console(stderr=True).print(Group("", *render(report)))


def compare(before: Path, after: Path, limit: float | None) -> dict[str, Any]:
    old, new = job.aggregate(logs.find(before)), job.aggregate(logs.find(after))
    return comparison.compare(old, new, limit)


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
