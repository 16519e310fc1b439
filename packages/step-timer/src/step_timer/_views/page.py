"""Renders a report as one self-contained HTML page."""

import json
from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np

from step_timer._analysis import warmup
from step_timer._analysis.job import Job
from step_timer._events import log_format
from step_timer._events import names as phase
from step_timer._views import text

_MAX_ROWS, _MAX_PHASES, _MAX_LINES = 128, 10, 10
_MAX_TABLE_RANKS = 1024
COLLECTIVES = "in collectives"
_ACTIVITIES = (
    *(phase.EARLIER_ATTEMPTS, phase.STARTUP, phase.COMPILE, "training", phase.GENERATION),
    *(phase.EVALUATION, phase.CHECKPOINT, phase.IDLE, phase.SHUTDOWN, phase.UNRECORDED, phase.HANG),
)
"""What the chart of the whole run tells apart. A group of ranks shows the last that any is in."""


def render(job: Job, report: text.Report) -> str:
    charts = _charts(job, report) | {"run": _whole_run(job), "memory": list(_memory(job))}
    data = json.dumps(charts, separators=(",", ":"), allow_nan=False)
    assets = files(__package__)
    return Template(assets.joinpath("page.html").read_text("utf-8")).substitute(
        name=_text(job.run.folder.resolve().name),
        headline=_text(text.headline(report)),
        where=" on the device" if text.has_device(report) else "",
        findings="".join(_findings(report)),
        warnings=_each("li", report["warnings"]),
        command=_command(report),
        lines=_lines(report),
        communication=_communication(report),
        ranks=_ranks(report),
        phases=_table(*text.table(report)),
        rates=_each("li", text.rates(report)),
        data=data.replace("<", "\\u003c"),
        script=assets.joinpath("page.js").read_text("utf-8"),
    )


def _text(value: str) -> str:
    return escape(text.printable(value))


def _each(tag: str, items: Iterable[str]) -> str:
    return "".join(f"<{tag}>{_text(item)}</{tag}>" for item in items)


def _table(headers: list[str], rows: list[list[str]]) -> str:
    """A header that starts with `>` is of numbers."""
    styles = ["" if header.startswith(">") else ' class="text"' for header in headers]

    def row(tag: str, cells: Iterable[str]) -> str:
        pairs = zip(styles, map(_text, cells), strict=True)
        return "<tr>" + "".join(f"<{tag}{style}>{cell}</{tag}>" for style, cell in pairs) + "</tr>"

    head = row("th", (header.lstrip(">") for header in headers))
    return f'<div class="scroll"><table>{head}{"".join(row("td", r) for r in rows)}</table></div>'


def _command(report: text.Report) -> str:
    command = _each("code", filter(None, [report["command"]]))
    status = text.status(report) or ("finished" if report["finished"] else "no end recorded")
    style = ' class="failed"' if report["exit_status"] else ""
    return f"{command} <b{style}>{_text(status)}</b>"


def _findings(report: text.Report) -> Iterator[str]:
    for finding in report["findings"]:
        style = ' class="hang"' if finding["kind"] == "hang" else ""
        summary, advice = (_each("p", [finding[key]]) for key in ("summary", "advice"))
        lines = _each("code", text.where(finding))
        title = _each("h3", [text.cost(finding)])
        yield f"<article{style}>{title}{summary}{lines}{advice}</article>"
    if not report["findings"]:
        is_healthy = report["steps"] and report["finished"] and not report["exit_status"]
        style = "quiet" if is_healthy else "unsure"
        yield f'<article class="{style}"><h3>{_text(text.no_findings(report))}</h3></article>'


def _lines(report: text.Report) -> str:
    if not report["hotspots"]:
        return ""
    title = "<h2>Top lines <small>the host's time, mean of the ranks</small></h2>"
    modules = _each("li", filter(None, [text.slowest_module(report)]))
    return f"{title}{_table(*text.hotspots(report, _MAX_LINES))}<ul>{modules}</ul>"


def _communication(report: text.Report) -> str:
    sentence = text.communication(report)
    return f"<h2>Communication</h2><p>{_text(sentence)}.</p>" if sentence else ""


def _ranks(report: text.Report) -> str:
    headers, rows = text.ranks(report)
    hidden = len(rows) - _MAX_TABLE_RANKS
    more = f"<p>{hidden:,} more ranks are in the JSON report.</p>" if hidden > 0 else ""
    return _table(headers, rows[:_MAX_TABLE_RANKS]) + more


def _rows(job: Job) -> list[Any]:
    return np.array_split(np.arange(len(job.ranks)), min(len(job.ranks), _MAX_ROWS))


def _whole_run(job: Job) -> dict[str, Any]:
    """Return each row's activity at evenly spaced moments, or -1 where it has no log."""
    numbers = {name: index for index, name in enumerate(_ACTIVITIES)} | {None: -1}
    table = np.array(
        [[numbers.get(name, numbers["training"]) for name in rank.phases_at] for rank in job.ranks]
    )
    return {
        "launched": job.launched,
        "seconds": job.duration,
        "names": _ACTIVITIES,
        "rows": [table[row].max(axis=0).tolist() for row in _rows(job)],
    }


def _memory(job: Job) -> Iterator[dict[str, Any]]:
    for kind in log_format.MEMORY:
        if found := [rank.memory[kind] for rank in job.ranks if kind in rank.memory]:
            shown = max(found, key=lambda memory: (memory.growth or 0, memory.peak))
            yield {"name": kind, "steps": shown.steps.tolist(), "bytes": shown.sizes.tolist()}


def _charts(job: Job, report: text.Report) -> dict[str, Any]:
    """Return the charts' data: microseconds per step, by phase, row of ranks and bin of steps."""
    hidden = warmup.OUTSIDE_TRAINING
    totals = {name: seconds for name, seconds in text.seconds(report).items() if name not in hidden}
    occurring = [name for name, seconds in totals.items() if seconds]
    kept = sorted(occurring, key=lambda name: -totals[name])[:_MAX_PHASES]
    groups = {name: [name] for name in totals if name in kept}
    if rest := [name for name in occurring if name not in kept]:
        groups["the rest"] = rest
    rows = _rows(job)
    stacked, heat, nothing = {}, {}, np.zeros(len(job.edges) - 1)
    for title, names in groups.items():
        table = np.ma.masked_invalid(
            [sum(r.bins.get(n, nothing) for n in names) for r in job.ranks]
        )
        stacked[title] = _integers(table.mean(axis=0))
        heat[title] = [_integers(table[row].max(axis=0)) for row in rows]
    labels = [sorted({job.ranks[i].log.rank or 0 for i in (row[0], row[-1])}) for row in rows]
    suspects = [finding["phase"] for finding in report["findings"]] + kept
    maps = {}
    if any(rank.collective_bins is not None for rank in job.ranks):
        waits = [nothing if r.collective_bins is None else r.collective_bins for r in job.ranks]
        table = np.ma.masked_invalid(waits)
        maps[COLLECTIVES] = [_integers(table[row].max(axis=0)) for row in rows]
        # Under FSDP all ranks have the same phases, and the slow one is the one that never waits.
        if report["findings"] and report["findings"][0]["kind"] in ("straggler", "imbalance"):
            suspects.insert(0, COLLECTIVES)
    ends = np.ma.masked_invalid([rank.step_ends for rank in job.ranks]).max(axis=0)
    return {
        "edges": job.edges.tolist(),
        "phases": [{"name": name, "mean": stacked[name], "ranks": heat[name]} for name in groups],
        "rows": ["\N{EN DASH}".join(map(str, ends)) for ends in labels],
        "times": np.round((ends - job.launched).filled(job.duration), 3).tolist(),
        "maps": [{"name": name, "ranks": table} for name, table in maps.items()],
        "first": next((name for name in suspects if name in groups or name in maps), None),
    }


def _integers(seconds: Any) -> list[int]:
    """Convert to microseconds, with -1 for the steps that a rank's log does not reach."""
    return [round(value) for value in (1e6 * seconds).filled(-1).tolist()]
