"""Parses what users type: meshes, shapes, shardings and attributes."""

import ast
import re
from collections.abc import Iterable
from typing import Any

from paddle_spmd._sharding import Mesh, Reduction, Shape, Sharding

_MAX_DEVICES = 2**20
_TIMES = r"\s*[xX\u00d7*,]\s*"


def _bare(text: str) -> str:
    """Strip the quotes that some shells pass on, and the enclosing brackets."""
    text = re.sub("['\"]", "", text).strip()
    is_enclosed = text[:1] + text[-1:] in ("[]", "()", "{}")
    return text[1:-1].strip(" ,") if is_enclosed else text


def rejoined(words: Iterable[str]) -> list[str]:
    """Undo the shell's splitting of an argument that was typed with spaces, as `[8, 16]`."""
    joined: list[str] = []
    for word in words:
        last = joined[-1] if joined else ""
        is_open = sum(map(last.count, "[(")) > sum(map(last.count, "])"))
        dangles = re.search(r"([,:=+*]| x)$", last) and not re.search(r":|^\w+=", word)
        if last and (is_open or dangles or last[-1] == "+" or re.match(r"[,=+*]|[:x]$", word)):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def mesh(text: str) -> Mesh:
    """Parse a mesh such as `dp=2,mp=4`. The axes of `2x4` are called d0 and d1, as in Paddle."""
    inner = _bare(text.strip().removeprefix("Mesh")).strip(", ")
    if re.fullmatch(rf"[0-9]+({_TIMES}[0-9]+)*", inner):
        items = [f"d{dim}={size}" for dim, size in enumerate(re.split(_TIMES, inner))]
    else:
        items = re.split(r"[,;\s]+", re.sub(r"\s*[=:]\s*", "=", inner))
    sizes: dict[str, int] = {}
    for item in items:
        if not (found := re.fullmatch(r"([^\W\d]\w*)=([0-9]{1,9})", item)) or found[1] in sizes:
            raise ValueError(
                f"a mesh is distinct names with their sizes, such as dp=2,mp=4, not {text!r}"
            )
        sizes[found[1]] = int(found[2])
    if (result := Mesh(**sizes)).devices(sizes) > _MAX_DEVICES:
        raise ValueError(f"the mesh {text!r} has more than {_MAX_DEVICES:,} devices")
    return result


def shape(text: str) -> Shape:
    """Parse a shape such as `8x1024` or `[8, 1024]`. `?` is a size that is not known."""
    inner = _bare(text).strip(" ,")
    if inner.lower() in ("", "scalar", "none"):
        return ()
    sizes = re.split(_TIMES, inner)
    if not all(re.fullmatch(r"[0-9]{1,18}|\?|-1", size) for size in sizes):
        raise ValueError(f"a shape is sizes joined by x, such as 8x1024, not {text!r}")
    return tuple(-1 if size == "?" else int(size) for size in sizes)


def spec(entries: list[str]) -> tuple[tuple[str, ...], ...]:
    """Parse entries, each an axis, several axes joined by `*` or `.`, or `-` for none."""
    unsharded = "", "-", "_", "none", "null", "-1"
    return tuple(
        () if entry.strip().lower() in unsharded else tuple(re.split(r"\s*[*.]\s*", entry.strip()))
        for entry in entries
    )


def sharding(text: str, mesh: Mesh) -> Sharding:
    """Parse `dp,-`, or `dp,-+sum=mp` for a partial value. Axes may be numbers, as in `0,-1`."""
    names = {str(position): axis for position, axis in enumerate(mesh)}
    dims, *terms = re.sub("['\"]", "", text).split("+")
    partial = {}
    for term in terms:
        found = re.fullmatch(r"\s*(?:partial )?(?:(\w+)(?:\s*=\s*| on ))?(\w+)\s*", term)
        if not found or (kind := (found[1] or "sum").upper()) not in Reduction.__members__:
            kinds = ", ".join(Reduction).lower()
            raise ValueError(f"a partial value is written as +sum=mp, by {kinds}, not +{term}")
        partial[names.get(found[2], found[2])] = kind
    inner = re.sub(r"[\[(](.*?)[\])]", lambda axes: axes[1].replace(",", "*"), _bare(dims))
    entries = spec(inner.split(",") if inner else [])
    return Sharding.of([[names.get(axis, axis) for axis in axes] for axes in entries], partial)


def tensor(text: str, mesh: Mesh) -> tuple[Shape, Sharding]:
    """Parse `8x16:dp,-`, or a tensor as it is printed. With no sharding it is replicated."""
    sizes, *rest = re.split(":| as ", text, maxsplit=1)
    dims = shape(sizes)
    return dims, sharding(rest[0], mesh) if rest else Sharding.replicated(len(dims))


def attribute(text: str) -> Any:
    """Parse a number, a flag, or a list such as `1,0` or `2x4`. Return other text as it is."""
    words = {"true": True, "false": False, "inf": float("inf"), "-inf": float("-inf")}
    text = re.sub(r"(?<=\d)\s*x\s*(?=-?\d)", ",", text.strip(" '\""))
    try:
        value = words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text
    return list(value) if isinstance(value, tuple) else value
