"""The work of `report` and `compare`, and how a report is shown in a terminal."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from step_timer._analysis import comparison, job, summary
from step_timer._cli import shell
from step_timer._errors import LogError
from step_timer._events.flops import Flops
from step_timer._runs import selection
from step_timer._views import files, page, text, trace

_TOP_LINES = 5
_MIN_SECONDS_WITHOUT_STEPS = 5
"""After a shorter program with no step and no finding, `run` prints no report."""


def make(
    folder: Path, flops: Flops, *, html: Path | None, trace_file: Path | None, steps: range | None
) -> text.Report:
    """Return the report, after writing the page and the trace if they were asked for."""
    aggregated = job.aggregate(selection.find(folder))
    report = summary.summarize(aggregated, flops)
    if html:
        _write(html, [page.render(aggregated, report)])
    if trace_file:
        limit = max(trace.DEFAULT_RANK_STEPS // len(aggregated.ranks), 1)
        if steps is None and aggregated.length > limit:
            report["warnings"].append(
                f"The trace has the first {limit:,} steps. Choose others with --trace-steps."
            )
        _write(trace_file, trace.events(aggregated, steps or range(limit)))
    return report


def _write(path: Path, parts: Iterable[str]) -> None:
    try:
        files.write_atomically(path, parts)
    except OSError as error:
        shell.refuse(f"cannot write {shell.escape(path)}: {error.strerror}.")


def render(report: text.Report) -> Iterator[RenderableType]:
    for number, finding in enumerate(report["findings"], 1):
        yield Text(f"{number}. {text.cost(finding)}", "bold")
        lines = [text.printable(finding["summary"]), text.printable(finding["advice"])]
        lines[1:1] = (f"  {line}" for line in text.where(finding, is_brief=True))
        yield Padding(Text("\n".join(lines)), (0, 0, 1, 3), expand=False)
    if not report["findings"]:
        yield Text(f"{text.no_findings(report)}.\n", "bold")
    yield shell.table(text.headline(report), *text.table(report))
    if report["hotspots"]:
        yield shell.table("Top lines", *text.hotspots(report, _TOP_LINES))
    yield from map(Text, text.facts(report))
    for warning in report["warnings"]:
        yield Text(f"warning: {text.printable(warning)}", "yellow")


def print_after_run(folder: Path, job_name: str) -> None:
    """Print the job's own report on standard error, or raise `LogError` if it is empty."""
    report = summary.summarize(job.aggregate(selection.find(folder, job_name)))
    is_brief = report["wall_s"] < _MIN_SECONDS_WITHOUT_STEPS
    if is_brief and not (any(row["steps"] for row in report["per_rank"]) or report["findings"]):
        raise LogError(" ".join(["the program made no training step.", *report["warnings"]]))
    shell.console(stderr=True).print(Group("", *render(report)))


def compare(before: Path, after: Path, limit: float | None) -> dict[str, Any]:
    old, new = (job.aggregate(selection.find(folder)) for folder in (before, after))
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
    yield from (f"warning: {text.printable(warning)}" for warning in result["warnings"])
