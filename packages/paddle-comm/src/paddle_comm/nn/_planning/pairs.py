"""Finds the column layers that feed each row layer, from the model's structure."""

from itertools import groupby
from typing import Any, NamedTuple

from paddle.nn import Layer, Sequential

from paddle_comm.nn._layers import ColumnParallelLinear, RowParallelLinear
from paddle_comm.nn._planning.styles import COLUMNS, Sublayers, ancestors


class Pair(NamedTuple):
    block: str  # the innermost layer that holds all of the others, and has a `forward`
    columns: list[str]
    row: str
    late_columns: list[str]  # created after the block's last row, so they may feed something else


def width_of(layer: Any) -> int:
    """Return the number of features that a parallel layer shards."""
    return int(layer._layouts["weight"].length)


def find_pairs(sublayers: Sublayers, styles: dict[str, str]) -> list[Pair]:
    """Pair layers within the innermost layer that holds both kinds, by their order and widths.

    This includes the layers that are already parallel.
    """
    columns: dict[str, int] = {}
    rows: dict[str, int] = {}
    seen = set()
    for name, layer in sublayers.items():
        if id(layer) in seen:
            continue
        seen.add(id(layer))
        if styles.get(name) in COLUMNS:
            columns[name] = layer.weight.shape[1]
        elif styles.get(name) == "row":
            rows[name] = layer.weight.shape[0]
        elif isinstance(layer, ColumnParallelLinear) and not layer.gather_output:
            columns[name] = width_of(layer)
        elif isinstance(layer, RowParallelLinear) and layer.input_is_parallel:
            rows[name] = width_of(layer)

    pairs: list[Pair] = []
    order = {name: index for index, name in enumerate(sublayers)}
    unpaired: dict[str, list[str]] = {name: [name] for name in (*columns, *rows)}
    for scope in reversed(sublayers):  # A layer comes after everything that it contains.
        members = sorted(unpaired.get(scope, []), key=order.__getitem__)
        outward = [scope, *ancestors(scope, sublayers)]
        if found := _pair_up(members, columns, rows, isinstance(sublayers[scope], Sequential)):
            called = [name for name in outward if _has_forward(sublayers[name])]
            pairs += [pair._replace(block=(called or [scope])[0]) for pair in found]
            members = [name for name in members if name in rows.keys() - {p.row for p in found}]
        for parent in outward[1:2]:
            unpaired.setdefault(parent, []).extend(members)
    return pairs


def _has_forward(layer: Layer) -> bool:
    return type(layer).forward is not Layer.forward


def _pair_up(
    members: list[str], columns: dict[str, int], rows: dict[str, int], runs_in_order: bool
) -> list[Pair]:
    runs = [list(run) for _, run in groupby(members, columns.__contains__)]
    if len(runs) == 2 and runs[0][0] in rows and not runs_in_order:
        runs.reverse()
    pairs: dict[str, Pair] = {}
    for run, following in zip(runs, [*runs[1:], []], strict=False):
        for name in filter(columns.__contains__, run):
            if following:
                row = next((row for row in following if rows[row] == columns[name]), following[0])
                pairs.setdefault(row, Pair("", [], row, [])).columns.append(name)
            elif pairs and not runs_in_order:
                next(reversed(pairs.values())).late_columns.append(name)
    return list(pairs.values())
