"""Groups the repeats of a layer under one name, such as `layers.[0-31].mlp`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

Row = dict[str, Any]


def pattern(path: str) -> str:
    return ".".join("*" if part.isdecimal() else part for part in path.split("."))


def fold(rows: Iterable[Mapping[str, Any]], summed: Sequence[str] = ()) -> list[Row]:
    """Merge the rows that differ only in their layer's numbers and in the `summed` fields."""
    groups = defaultdict(list)
    for row in rows:
        rest = [item for key, item in row.items() if key != "layer" and key not in summed]
        groups[pattern(row["layer"]), repr(rest)].append(row)
    return [
        {
            **group[0],
            "layer": _name([row["layer"] for row in group]),
            "count": len(group),
            **{key: sum(row[key] for row in group) for key in summed},
        }
        for group in groups.values()
    ]


def _name(paths: Sequence[str]) -> str:
    columns = map(set, zip(*(path.split(".") for path in paths), strict=True))
    return ".".join(min(parts) if len(parts) == 1 else _ranges(parts) for parts in columns)


def _ranges(parts: Iterable[str]) -> str:
    """Write numbers as runs, such as `[0-2,5]`."""
    numbered = enumerate(sorted(map(int, parts)))
    # Within a run of consecutive numbers, a number minus its position is constant.
    runs = [[n for _, n in run] for _, run in groupby(numbered, lambda pair: pair[1] - pair[0])]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"[{','.join(texts)}]"
