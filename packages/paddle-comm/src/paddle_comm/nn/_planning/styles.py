"""The styles of a plan, and the layers that they match."""

from collections.abc import Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase

from paddle.nn import Layer

FUSED = ("column_gate_up", "column_qkv", "column_kv", "column_interleaved")
COLUMNS = ("column", *FUSED)  # Their output is sharded.
STYLES = ("column", "column_gather", "row", "row_split", "vocab", *FUSED)

Sublayers = dict[str, Layer]  # by name, in the order of their creation


def match_plan(plan: Mapping[str, str], sublayers: Sublayers) -> dict[str, str]:
    """Return the style of each sublayer that the plan matches."""
    styles: dict[str, str] = {}
    for pattern, style in plan.items():
        if style not in STYLES:
            raise ValueError(f"{pattern!r} has the style {style!r}. Use {', '.join(STYLES)}.")
        names = [name for name in sublayers if name == pattern or fnmatchcase(name, pattern)]
        if not names:
            nearest = get_close_matches(pattern, sublayers, cutoff=0.3)
            hint = f" The nearest are {', '.join(map(repr, nearest))}." if nearest else ""
            raise ValueError(f"{pattern!r} matches no sublayer.{hint}")
        for name in names:
            if styles.setdefault(name, style) != style:
                raise ValueError(f"the plan makes {name!r} both {styles[name]!r} and {style!r}")
    first_names: dict[int, str] = {}
    for name, sublayer in sublayers.items():
        first = first_names.setdefault(id(sublayer), name)
        if styles.get(first) != styles.get(name):
            raise ValueError(f"{first!r} and {name!r} are one layer, so give them one style")
    return styles


def join(*names: str) -> str:
    """Join names with dots. The model's own name is empty."""
    return ".".join(filter(None, names))


def ancestors(name: str, sublayers: Sublayers) -> list[str]:
    """Return the names of the layers that contain a layer, from its parent up to the model."""
    parts = name.split(".") if name else []
    prefixes = [".".join(parts[:length]) for length in reversed(range(len(parts)))]
    return [prefix for prefix in prefixes if prefix in sublayers]
