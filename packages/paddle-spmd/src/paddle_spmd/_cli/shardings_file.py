"""Shardings as TOML: a line such as `"layers.*.q.weight" = ["-", "mp"]` for each key."""

import json
import re
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from fnmatch import filter as matching
from pathlib import Path
from typing import Any

from paddle_spmd._cli import parsing
from paddle_spmd._cli.grouping import pattern
from paddle_spmd._sharding import Axes, Mesh, Sharding, Spec

MAX_BYTES = 2**20

_EXAMPLE = (
    'Each line is like "layers.*.q.weight" = ["-", "mp"], where "-" is an unsharded dimension.'
)
_BARE_KEY = re.compile(r"^([ \t]*)([\w*?][\w*?.\[\]!-]*)(?=[ \t]*=)", re.MULTILINE)


def read(path: Path, mesh: Mesh) -> dict[str, Spec | Sharding]:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} is larger than a file of shardings may be, which is 1 MiB")
    try:
        text = re.sub(r"\r\n?", "\n", content.decode(json.detect_encoding(content)))
        # TOML would refuse a bare glob, and regroup bare dotted names, whose order matters.
        table = tomllib.loads(_BARE_KEY.sub(r'\1"\2"', text))
        return dict(_entries(table, "", mesh))
    except UnicodeError:
        raise ValueError(f"{path} is not Unicode text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}. {_EXAMPLE}") from None


def _entries(
    table: Mapping[str, Any], prefix: str, mesh: Mesh
) -> Iterator[tuple[str, Spec | Sharding]]:
    """Yield each key and spec. A table's name is a prefix of its keys, except `[shardings]`."""
    for key, item in table.items():
        if isinstance(item, dict):
            inner = "" if prefix + key == "shardings" else f"{prefix}{key}."
            yield from _entries(item, inner, mesh)
        elif isinstance(item, str):
            yield prefix + key, parsing.sharding(item, mesh)
        elif isinstance(item, list):
            yield prefix + key, [_axes(entry, prefix + key) for entry in item]
        else:
            raise ValueError(f"{prefix + key!r} needs a list, not {item!r}")


def _axes(entry: Any, key: str) -> Axes:
    names = entry if isinstance(entry, list) else [entry]
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"{key!r} needs names of mesh axes, not {entry!r}")
    return sum(parsing.spec(names), ())


def folded(shardings: Mapping[str, Spec]) -> dict[str, list[Any]]:
    """Return the specs that shard something. A repeated tensor has a glob, then its exceptions."""
    specs = {name: Sharding.of(spec).spec for name, spec in shardings.items()}
    repeats = defaultdict(list)
    for name in specs:
        repeats[pattern(name)].append(name)
    found = {}
    for glob, names in repeats.items():
        ((usual, count),) = Counter(specs[name] for name in names).most_common(1)
        fits = {len(specs[name]) for name in names} == {len(usual)}
        if count > 1 and any(usual) and fits and matching(specs, glob) == names:
            found[glob] = usual
            found |= {name: specs[name] for name in names if specs[name] != usual}
        else:
            found |= {name: specs[name] for name in names if any(specs[name])}
    return {
        key: [list(axes) if isinstance(axes, tuple) else axes or "-" for axes in spec]
        for key, spec in found.items()
    }


def lines(shardings: Mapping[str, list[Any]]) -> Iterator[str]:
    """Yield lines of TOML. Names that cannot be printed use escapes that TOML reads back."""
    for key, spec in shardings.items():
        line = f"{json.dumps(key, ensure_ascii=False)} = {json.dumps(spec, ensure_ascii=False)}"
        yield "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in line)
