"""A report as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterable, Iterator, Mapping
from html import escape
from importlib.resources import files

from paddle_spmd._cli import units
from paddle_spmd._cli.grouping import Row
from paddle_spmd._cli.report import TOP_LAYER, Report, heading, outcome, overflow, totals, verdict

_COLOURS, _MAX_SHARDS_DRAWN = 4, 8
_WIDTH, _HEIGHT = 32, 18


def render_page(report: Report) -> str:
    return page(heading(report), _sections(report))


def page(title: str, sections: Iterable[str]) -> str:
    title = escape(title)
    style = files("paddle_spmd._cli").joinpath("html_report.css").read_text("utf-8")
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,"><title>{title}</title><style>{style}</style>\n'
        f"<h1>{title}</h1>\n" + "\n".join(sections) + "\n</html>\n"
    )


def tiles(figures: Iterable[tuple[str, str, str]]) -> str:
    cells = (
        f"<div>{name}<strong>{value}</strong><small>{detail}</small></div>"
        for name, value, detail in figures
    )
    return f'<div class="totals">{"".join(cells)}</div>'


def _sections(report: Report) -> Iterator[str]:
    mesh = report["mesh"]
    if sentence := overflow(report):
        yield f'<p class="hazard"><strong>{sentence}</strong></p>'
    yield tiles(totals(report))
    yield f"<h2>Hazards</h2><p>{escape(verdict(report))}</p>"
    for hazard in report["hazards"]:
        yield (
            f'<p class="hazard">{_layer(hazard)} <strong>{escape(outcome(hazard))}</strong>: '
            f"{escape(hazard['reason'])}.<br>Fix: {escape(hazard['fix'])}</p>"
        )

    items = "".join(f"<li>{escape(text)}" for text in report["assumptions"])
    yield f"<h2>Assumptions</h2><ul>{items}</ul>"
    yield (
        '<h2>Layers</h2><p class="note">A picture shows how the first and last dimensions are '
        'sharded. A shaded one is a partial value. <span class="key compute"></span> computing, '
        '<span class="key communication"></span> communicating, in all repeats together.</p>'
    )
    layers = report["layers"]
    longest = max((r["compute_seconds"] + r["communication_seconds"] for r in layers), default=0)
    yield table(
        ["Layer", "Weights", "Result", "Communication", "Time"],
        (_layer_cells(row, mesh, longest or 1) for row in layers),
    )

    if report["collectives"]:
        yield "<h2>Collectives, the costliest first</h2>"
        yield table(
            ["Layer", "Collective", "Phase", "Each rank", "Time", "Why"],
            (_collective_cells(row, mesh) for row in report["collectives"]),
        )


def _layer_cells(row: Row, mesh: Mapping[str, int], longest: float) -> str:
    weights = [
        f"{_tensor(item, mesh)} <small>{escape(item['name'])}</small>" for item in row["weights"]
    ]
    collectives = [_collective(collective, mesh) for collective in row["collectives"]]
    times = {name: row[f"{name}_seconds"] for name in ("compute", "communication")}
    bars = (f'<i class="{name}" style="width:{t / longest:.1%}"></i>' for name, t in times.items())
    cells = (
        _layer(row),
        "<br>".join(weights),
        _tensor(row["output"], mesh) if row["output"] else "",
        "<br>".join(collectives),
        f'{units.seconds(sum(times.values()))}<div class="bar">{"".join(bars)}</div>',
    )
    return "".join(f"<td>{cell}" for cell in cells)


def _collective(collective: Row, mesh: Mapping[str, int]) -> str:
    count = f"{collective['count']} &times; " if collective["count"] > 1 else ""
    kind, phase = escape(collective["kind"]), escape(collective["phase"])
    return f"{count}{kind} {_axis(collective['axis'], mesh)} <small>{phase}</small>"


def _collective_cells(row: Row, mesh: Mapping[str, int]) -> str:
    return (
        f"<td>{_layer(row)}<td>{escape(row['kind'])} {_axis(row['axis'], mesh)}"
        f"<td>{escape(row['phase'])}<td>{row['count']} &times; {units.size(row['bytes'])}"
        f'<td>{units.seconds(row["seconds"])}<td class="why">{escape(row["reason"])}'
    )


def table(headers: Iterable[str], rows: Iterable[str]) -> str:
    head = "".join(f"<th>{header}" for header in headers)
    body = "\n".join(f"<tr>{row}" for row in rows)
    return f'<div class="scroll"><table><tr>{head}\n{body}</table></div>'


def _layer(row: Row) -> str:
    return f"<code>{escape(row['layer'] or TOP_LAYER)}</code>"


def _colour(axis: str, mesh: Mapping[str, int]) -> str:
    return f"axis{list(mesh).index(axis) % _COLOURS}"


def _axis(axis: str, mesh: Mapping[str, int]) -> str:
    return f'<b class="{_colour(axis, mesh)}">{escape(axis)}</b>'


def _tensor(tensor: Row, mesh: Mapping[str, int]) -> str:
    """Return a picture of the shards, and then the shape, as `4096 x 11008/mp`."""
    sizes = (
        "/".join([str(size) if size >= 0 else "?", *(_axis(axis, mesh) for axis in axes)])
        for size, axes in zip(tensor["shape"], tensor["dims"], strict=True)
    )
    terms = "".join(f" + partial {_axis(axis, mesh)}" for axis in tensor["partial"])
    text = ("&times;".join(sizes) or "scalar") + terms
    return f'<span class="tensor">{_picture(tensor, mesh)}{text}</span>'


def _picture(tensor: Row, mesh: Mapping[str, int]) -> str:
    dims, partial = tensor["dims"], tensor["partial"]
    shade = f"partial {_colour(partial[0], mesh)}" if partial else ""
    shapes = [f'<rect class="{shade}" x=".5" y=".5" width="{_WIDTH}" height="{_HEIGHT}"/>']
    rows = dims[0] if len(dims) > 1 else ()
    columns = dims[-1] if dims else ()
    for axes, is_row in (rows, True), (columns, False):
        if axes:
            axis = axes[0]  # only the outermost axis is drawn
            parts = min(mesh[axis], _MAX_SHARDS_DRAWN)
            lines = (
                f"M0 {_HEIGHT * at / parts + 0.5:.1f}h{_WIDTH}"
                if is_row
                else f"M{_WIDTH * at / parts + 0.5:.1f} 0v{_HEIGHT}"
                for at in range(1, parts)
            )
            shapes.append(f'<path class="{_colour(axis, mesh)}" d="{"".join(lines)}"/>')
    size = f'width="{_WIDTH + 1}" height="{_HEIGHT + 1}"'
    return f'<svg {size} aria-hidden="true">{"".join(shapes)}</svg>'
