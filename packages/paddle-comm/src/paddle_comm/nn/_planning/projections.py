"""Chooses the layouts of the column layers that feed one row layer."""

from typing import NamedTuple

from paddle_comm._communicator import Communicator
from paddle_comm.nn._checks.model import Count
from paddle_comm.nn._layout import Layout
from paddle_comm.nn._parameters import check_divisible
from paddle_comm.nn._planning.heads import Heads, find_heads, role_of
from paddle_comm.nn._planning.pairs import Pair
from paddle_comm.nn._planning.styles import Sublayers


class Doubt(NamedTuple):
    """Why only gathering the columns' outputs is sure to give the serial result."""

    name: str  # of a layer or an attribute
    message: str  # with {} for the name


_UNKNOWN_ORDER = (
    "the style 'column' does not say how the fused parts of {} are ordered. So the ranks gather "
    "the output of each such layer, and all repeat the work up to its row layer. To divide that "
    "work too, use 'column_gate_up', 'column_qkv', 'column_kv' or 'column_interleaved', and check "
    "your choice with verify=."
)
_UNKNOWN_HEAD_SIZE = (
    "the model's code divides by {}, so changing that count might change the size of a head. The "
    "ranks therefore all compute every head of such a layer. To divide the heads, pass verify=, or "
    "have the code read a head's size from an attribute head_dim."
)


class Projections(NamedTuple):
    columns: list[str]
    layouts: dict[str, Layout]  # of the columns that are not split evenly
    counts: list[Count]
    doubt: Doubt | None = None


def plan_projections(
    pair: Pair,
    sublayers: Sublayers,
    styles: dict[str, str],
    communicator: Communicator,
    is_verified: bool,
) -> Projections:
    features, ranks = sublayers[pair.row].weight.shape[0], communicator.size
    columns = pair.columns + [name for name in pair.late_columns if role_of(name)]
    widths: dict[str, int] = {name: sublayers[name].weight.shape[1] for name in columns}
    heads = find_heads(pair, sublayers, ranks)

    fused = _find_unstated_fusion(widths, features, styles)
    if fused:
        styles = styles | {fused: "column_interleaved"}  # which is what one block a rank means
    doubt = Doubt(fused, _UNKNOWN_ORDER) if fused else None
    is_attention = len(columns) >= 3 or any(
        styles[name] in ("column_qkv", "column_kv")
        or (styles[name] == "column_interleaved" and _holds_qkv(width, features, heads))
        or role_of(name) == "q"
        for name, width in widths.items()
    )
    if heads is not None and is_attention and (divisor := heads.find_divisor()):
        doubt = doubt or Doubt(divisor, _UNKNOWN_HEAD_SIZE)
    if doubt and not is_verified:
        whole = heads.counts(heads.keys or heads.queries, 1) if heads else []
        return Projections(columns, {}, whole, doubt)

    heads = heads if is_attention else None
    key_width = _key_width(widths, features, styles, heads)
    blocks, counts = ranks, []
    if heads is not None:
        if not is_verified:
            heads.check_keys_are_sharded(styles)
        keys = heads.keys or min(max(key_width // heads.size, 1), heads.queries)
        heads.check(keys, ranks)
        blocks, counts = min(keys, ranks), heads.counts(keys, ranks)

    layouts = {}
    for name, width in widths.items():
        style = styles[name]
        if style == "column_interleaved":
            if blocks < ranks and width == features + 2 * key_width:
                layouts[name] = _share_groups(communicator, features, key_width, blocks)
        elif style != "column" or (width == key_width and blocks < ranks):
            parts = {
                "column": [(key_width, blocks)],
                "column_gate_up": [(features, ranks)] * 2,
                "column_kv": [(key_width, blocks)] * 2,
                "column_qkv": [(features, ranks), *[(key_width, blocks)] * 2],
            }[style]
            _check_parts(name, style, width, parts, pair.row, communicator)
            layouts[name] = Layout.of_parts(communicator, 1, parts)
    return Projections(columns, layouts, counts)


def plan_lone_projection(name: str, style: str, width: int, communicator: Communicator) -> Layout:
    """Return the layout of a column layer that feeds no row layer."""
    if style == "column_qkv":
        raise ValueError(
            f"{name!r} is 'column_qkv', but no 'row' layer beside it gives the queries' width"
        )
    parts = 2 if style in ("column_gate_up", "column_kv") else 1
    if width % parts:
        raise ValueError(f"{name!r} has {width} output features, so it has no two equal halves")
    subject = f"dimension 1 of {name}.weight" if parts == 1 else f"each half of {name!r}"
    check_divisible(subject, width // parts, communicator)
    return Layout.of_parts(communicator, 1, [(width // parts, communicator.size)] * parts)


def _find_unstated_fusion(
    widths: dict[str, int], features: int, styles: dict[str, str]
) -> str | None:
    """Return a plain column whose features, by its width or its name, are not one per input."""
    plain = [name for name in widths if styles[name] == "column"]
    for name in plain:
        if widths[name] > features or role_of(name) == "kv":
            return name
    return plain[0] if len(plain) == len(widths) and features not in widths.values() else None


def _holds_qkv(width: int, features: int, heads: Heads | None) -> bool:
    return heads is not None and width == features + 2 * (heads.keys or heads.queries) * heads.size


def _key_width(
    widths: dict[str, int], features: int, styles: dict[str, str], heads: Heads | None
) -> int:
    if heads is not None and heads.keys:
        return heads.keys * heads.size
    for name, width in widths.items():
        if styles[name] == "column_kv":
            return width // 2
        if styles[name] in ("column_qkv", "column_interleaved") and len(widths) == 1:
            return max((width - features) // 2, 1)
    return min(widths.values())


def _check_parts(
    name: str,
    style: str,
    width: int,
    parts: list[tuple[int, int]],
    row: str,
    communicator: Communicator,
) -> None:
    if sum(length for length, _ in parts) != width:
        raise ValueError(
            f"{name!r} has {width} output features, but as {style!r} before {row!r} it would have "
            + " + ".join(str(length) for length, _ in parts)
        )
    for length, blocks in parts:
        if blocks == communicator.size:
            check_divisible(f"a part of {name!r}", length, communicator)


def _share_groups(communicator: Communicator, features: int, key_width: int, keys: int) -> Layout:
    """Lay out groups of queries, a key and a value, where several ranks divide each group."""
    ranks_per_key = communicator.size // keys
    queries, group = features // keys, (features + 2 * key_width) // keys
    own = queries // ranks_per_key
    spans = [
        [(start + i * own, start + (i + 1) * own), (start + queries, start + group)]
        for start in range(0, keys * group, group)
        for i in range(ranks_per_key)
    ]
    return Layout(communicator, 1, spans)
