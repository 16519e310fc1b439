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
from step_timer._views import text

_MAX_ROWS, _MAX_PHASES = 128, 10


def render(job: Job, report: text.Report) -> str:
    headers, rows = text.table(report)
    data = json.dumps(_charts(job, report), separators=(",", ":"), allow_nan=False)
    assets = files(__package__)
    return Template(assets.joinpath("page.html").read_text("utf-8")).substitute(
        name=_text(job.run.folder.resolve().name),
        headline=_text(text.headline(report)),
        where=" on the device" if text.has_device(report) else "",
        findings="".join(_findings(report)),
        warnings=_each("li", report["warnings"]),
        rates=_each("li", text.rates(report)),
        headers=_each("th", (header.lstrip(">") for header in headers)),
        rows="".join(f"<tr>{_each('td', row)}</tr>" for row in rows),
        data=data.replace("<", "\\u003c"),
        script=assets.joinpath("page.js").read_text("utf-8"),
    )


def _text(value: str) -> str:
    return escape(text.printable(value))


def _each(tag: str, items: Iterable[str]) -> str:
    return "".join(f"<{tag}>{_text(item)}</{tag}>" for item in items)


def _findings(report: text.Report) -> Iterator[str]:
    for finding in report["findings"]:
        lines = _each("p", [finding["summary"], finding["advice"]])
        yield f"<article><h3>{_text(text.cost(finding))}</h3>{lines}</article>"
    if not report["findings"]:
        yield '<article class="quiet"><h3>No findings</h3></article>'


def _charts(job: Job, report: text.Report) -> dict[str, Any]:
    """Return the charts' data: microseconds per step, by phase, row of ranks and bin of steps."""
    hidden = warmup.OUTSIDE_TRAINING
    totals = {name: seconds for name, seconds in text.seconds(report).items() if name not in hidden}
    occurring = [name for name, seconds in totals.items() if seconds]
    kept = sorted(occurring, key=lambda name: -totals[name])[:_MAX_PHASES]
    groups = {name: [name] for name in totals if name in kept}
    if rest := [name for name in occurring if name not in kept]:
        groups["the rest"] = rest
    rows = np.array_split(np.arange(len(job.ranks)), min(len(job.ranks), _MAX_ROWS))
    stacked, heat, nothing = {}, {}, np.zeros(len(job.edges) - 1)
    for title, names in groups.items():
        table = np.ma.masked_invalid(
            [sum(r.bins.get(n, nothing) for n in names) for r in job.ranks]
        )
        stacked[title] = _integers(table.mean(axis=0))
        heat[title] = [_integers(table[row].max(axis=0)) for row in rows]
    labels = [sorted({job.ranks[i].log.rank or 0 for i in (row[0], row[-1])}) for row in rows]
    suspects = [finding["phase"] for finding in report["findings"]] + kept
    return {
        "edges": job.edges.tolist(),
        "phases": [{"name": name, "mean": stacked[name], "ranks": heat[name]} for name in groups],
        "rows": ["\N{EN DASH}".join(map(str, ends)) for ends in labels],
        "first": next((name for name in suspects if name in groups), None),
    }


def _integers(seconds: Any) -> list[int]:
    """Convert to microseconds, with -1 for the steps that a rank's log does not reach."""
    return [round(value) for value in (1e6 * seconds).filled(-1).tolist()]
