"""`tune`'s report as one HTML page, with every layout's time drawn against its memory."""

from collections.abc import Callable, Iterator, Mapping
from html import escape
from math import ceil, floor, log10

from paddle_spmd._cli import tune_report, units
from paddle_spmd._cli.html_report import page, table, tiles
from paddle_spmd._cli.tune_report import Report, gigabytes
from paddle_spmd._tuning.estimate import Estimate
from paddle_spmd._tuning.tune import Tuning

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 960, 460, 64, 46, 16
_MAX_TICKS = 12
_STATUSES = {
    "over": "exceeds the memory",
    "ruled": "fits, but Paddle rules it out",
    "fits": "fits",
}


def render_page(report: Report, tuning: Tuning) -> str:
    return page(tune_report.heading(report), _sections(report, tuning))


def _sections(report: Report, tuning: Tuning) -> Iterator[str]:
    if "error" in report:
        yield f'<p class="hazard"><strong>{escape(report["error"])}</strong></p>'
        yield from _chart(report, tuning)
        return
    best = report["estimates"][0]
    yield f"<p>Best: <code><strong>{escape(best['name'])}</strong></code></p>"
    yield from (f'<p class="hazard">{escape(warning)}</p>' for warning in best["warnings"])
    yield tiles(tune_report.totals(report))
    yield f"<p>{escape(report['why'])}</p>"
    yield from _chart(report, tuning)
    yield "<h2>The winner's time and memory</h2>"
    yield _breakdown(best["time"], best["seconds"], units.seconds)
    yield _breakdown(
        best["memory"], report["device_memory_bytes"] or best["memory_bytes"], gigabytes
    )
    yield "<h2>What ruled out the alternatives</h2>"
    yield table(
        ["Alternative", "Its best layout", "Verdict"],
        (
            f"<td>{escape(row['alternative'])}<td><code>{escape(row['name'])}</code>"
            f'<td class="why">It {escape(row["verdict"])}'
            for row in report["alternatives"]
        ),
    )
    blocks = (
        f"<div>{escape(title)}<pre>{escape(text)}</pre></div>"
        for title, text in tune_report.settings(report).items()
    )
    yield f'<h2>Settings</h2><div class="totals">{"".join(blocks)}</div>'
    items = "".join(f"<li>{escape(sentence)}" for sentence in tune_report.assumptions(report))
    yield f"<h2>Assumptions</h2><ul>{items}</ul>"


def _breakdown(parts: Mapping[str, float], total: float, spell: Callable[[float], str]) -> str:
    shown = list(enumerate((name, size) for name, size in parts.items() if size))
    bars = (f'<i class="part{n}" style="width:{size / total:.2%}"></i>' for n, (_, size) in shown)
    keys = (f'<span class="key part{n}"></span> {name} {spell(size)}' for n, (name, size) in shown)
    return f'<div class="bar wide">{"".join(bars)}</div><p class="note">{" &nbsp; ".join(keys)}</p>'


class _Scale:
    """A logarithmic axis that holds some values, from one pixel to another."""

    def __init__(self, values: list[float], start: float, end: float) -> None:
        self._low, self._high = log10(min(values)) - 0.06, log10(max(values)) + 0.06
        self._start, self._end = start, end

    def __call__(self, value: float) -> str:
        share = (log10(value) - self._low) / (self._high - self._low)
        return f"{self._start + share * (self._end - self._start):.1f}"

    def ticks(self) -> list[float]:
        powers = range(floor(self._low), ceil(self._high) + 1)
        for steps in (1, 1.5, 2, 3, 4, 5, 6, 8), (1, 2, 5), (1,):
            values = (step * 10.0**power for power in powers for step in steps)
            inside = [value for value in values if self._low <= log10(value) <= self._high]
            if len(inside) <= _MAX_TICKS:
                break
        return inside


def _chart(report: Report, tuning: Tuning) -> Iterator[str]:
    limit, floor_y = report["device_memory_bytes"], _HEIGHT - _BOTTOM
    sizes: list[float] = [estimate.memory_bytes for estimate in tuning.tried]
    x = _Scale([*sizes, limit] if limit else sizes, _LEFT, _WIDTH - _MARGIN)
    y = _Scale([estimate.seconds for estimate in tuning.tried], floor_y, _MARGIN)

    def point(estimate: Estimate, radius: float) -> str:
        label = f"{units.seconds(estimate.seconds)}, {gigabytes(estimate.memory_bytes)}"
        return (
            f'<circle cx="{x(estimate.memory_bytes)}" cy="{y(estimate.seconds)}" r="{radius}">'
            f"<title>{estimate.layout}: {label}</title></circle>"
        )

    shapes = [
        f'<path class="grid" d="M{x(size)} {_MARGIN}V{floor_y}"/>'
        f'<text x="{x(size)}" y="{floor_y + 16}" text-anchor="middle">{size / 1e9:,g}</text>'
        for size in x.ticks()
    ]
    shapes += [
        f'<path class="grid" d="M{_LEFT} {y(time)}H{_WIDTH - _MARGIN}"/>'
        f'<text x="{_LEFT - 6}" y="{y(time)}" dy="4" text-anchor="end">{time:,g}</text>'
        for time in y.ticks()
    ]
    for status in _STATUSES:
        points = (point(estimate, 2.5) for estimate in tuning.tried if _status(estimate) == status)
        shapes.append(f'<g class="{status}">{"".join(points)}</g>')
    if limit:
        shapes.append(
            f'<path class="limit" d="M{x(limit)} {_MARGIN}V{floor_y}"/>'
            f'<text class="limit" x="{x(limit)}" dx="6" y="{_MARGIN + 12}">'
            f"limit, {gigabytes(limit)}</text>"
        )
    if tuning.ranked:
        shapes.append(f'<g class="winner">{point(tuning.ranked[0], 6)}</g>')
    shapes.append(
        f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 6}" text-anchor="middle">Memory a device, GB</text>'
        f'<text transform="translate(14 {floor_y / 2}) rotate(-90)" text-anchor="middle">'
        "Seconds a step</text>"
    )
    keys = (
        f'<span class="key {status}"></span> {meaning}'
        for status, meaning in (_STATUSES | {"winner": "the winner"}).items()
    )
    yield f"<h2>All {report['tried']:,} layouts that were tried</h2>"
    yield f'<p class="note">{" &nbsp; ".join(keys)}. Point at a dot to see its layout.</p>'
    yield (
        f'<svg class="chart" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="Time against memory, on logarithmic axes">{"".join(shapes)}</svg>'
    )


def _status(estimate: Estimate) -> str:
    if not estimate.fits:
        return "over"
    return "ruled" if estimate.warnings else "fits"
