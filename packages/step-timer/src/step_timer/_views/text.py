"""The text that the terminal report and the HTML page share."""

from collections.abc import Iterator
from typing import Any

Report = dict[str, Any]


def printable(text: str) -> str:
    """Escape control characters, since names come from users' programs and logs."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def headline(report: Report) -> str:
    ranks = f" on {report['ranks']:,} ranks" if report["ranks"] > 1 else ""
    steps = "1 step" if report["steps"] == 1 else f"{report['steps']:,} steps"
    return f"{steps}{ranks} in {report['wall_s']:,.1f} s"


def cost(finding: dict[str, Any]) -> str:
    where = "" if finding["rank"] is None else f", rank {finding['rank']}"
    lost = f"{finding['seconds']:,.1f} s lost, {finding['share']:.0%} of the run"
    return f"{finding['kind']}{where}: {lost}"


def has_device(report: Report) -> bool:
    return any(row and row["device_seconds"] is not None for row in report["phases"].values())


def seconds(report: Report) -> dict[str, float]:
    """Return each phase's time: on the device where there is any, and otherwise on the host."""
    return {
        name: row["seconds"] if row["device_seconds"] is None else row["device_seconds"]
        for name, row in report["phases"].items()
        if row
    }


def table(report: Report) -> tuple[list[str], list[list[str]]]:
    """Return the headers and rows of the phases. A header that starts with `>` is of numbers."""
    shown, on_device = seconds(report), has_device(report)
    total, steps = sum(shown.values()), "device_step_ms" if on_device else "step_ms"
    rows = []
    for name, value in shown.items():
        row = report["phases"][name]
        if total and (value or row["seconds"]):
            figures = _number(value), f"{value / total:.0%}", *_percentiles(row[steps])
            rows.append([printable(name), *figures, _number(row["seconds"])])
    rows.append(["whole step", "", "", *_percentiles(report[steps]), ""])
    common = ">share", ">p50 ms", ">p90 ms", ">p99 ms"
    if on_device:
        return ["phase", ">device s", *common, ">host s"], rows
    return ["phase", ">seconds", *common], [row[:-1] for row in rows]


def rates(report: Report) -> Iterator[str]:
    found = report["rates"]
    for name, rate in found.items():
        is_repeat = name == "padded_tokens" and rate == found["tokens"]
        if rate and rate["steady_per_s"] is not None and not is_repeat:
            steady, whole = (_number(rate[key]) for key in ("steady_per_s", "end_to_end_per_s"))
            yield f"{steady} {name.replace('_', ' ')}/s steady, {whole} end to end"
    if report["flops_per_s"]:
        usage = f", an MFU of {report['mfu']:.1%}" if report["mfu"] else ""
        yield f"{report['flops_per_s'] / 1e12:,.3g} TFLOP/s on each rank{usage}"


def _percentiles(figures: dict[str, float] | None) -> list[str]:
    return [_number(figures[key]) if figures else "" for key in ("p50", "p90", "p99")]


def _number(value: float | None) -> str:
    if value is None:
        return ""
    if value >= 1000:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 100 else f"{value:.2f}"
