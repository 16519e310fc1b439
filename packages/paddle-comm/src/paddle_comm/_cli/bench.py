"""Times the all-reduce beside gloo, Open MPI and a memcpy."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import RenderableType

from paddle_comm._cli import shell
from paddle_comm._trial.ranks import run_ranks

SIZES = "4K,64K,1M,16M"
IMPLEMENTATIONS = {
    "paddle_comm": "paddle-comm",
    "gloo": "gloo",
    "mpi": "Open MPI",
    "memcpy": "memcpy",
}

_MAX_BYTES, _MAX_SIZES = 1 << 30, 32
_SHIFTS = {"": 0, "k": 10, "m": 20, "g": 30}


def parse_sizes(text: str) -> list[int]:
    """The distinct sizes in a text such as "512, 4K, 1.5 MiB", in bytes and ascending."""
    sizes = set()
    for item in filter(None, map(str.strip, re.split(r"[,;]|\s(?=[\d.])", text))):
        found = re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?)\s*(?:([kmg])i?)?b?", item, re.IGNORECASE)
        if not found:
            raise ValueError(f"{item!r} is not a size. Write sizes as in {SIZES}")
        size = float(found[1]) * 2 ** _SHIFTS[(found[2] or "").lower()]
        if size % 4 or not 0 < size <= _MAX_BYTES:
            raise ValueError(f"{item!r} must be a multiple of 4 bytes, from 4 bytes to 1G")
        sizes.add(int(size))
    if not 0 < len(sizes) <= _MAX_SIZES:
        raise ValueError(f"give 1 to {_MAX_SIZES} sizes, as in {SIZES}")
    return sorted(sizes)


def format_size(size: int) -> str:
    units = (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1))
    return next(f"{size // each} {unit}" for unit, each in units if size % each == 0)


def run(ranks: int, sizes: Sequence[int], *, with_mpi: bool = True) -> dict[str, Any]:
    result: dict[str, Any] = run_ranks(ranks, _compare, sizes, with_mpi)[0]
    for row in result["sizes"]:
        for peer in measured_implementations(result):
            row[f"{peer}_gb_per_s"] = row["bytes"] / row[f"{peer}_us"] / 1e3
    return result


def measured_implementations(result: dict[str, Any]) -> list[str]:
    return [peer for peer in IMPLEMENTATIONS if f"{peer}_us" in result["sizes"][0]]


def render(result: dict[str, Any]) -> Iterator[RenderableType]:
    peers, rows = measured_implementations(result), result["sizes"]
    rivals = [peer for peer in peers if peer in ("gloo", "mpi")]
    names = [f">{IMPLEMENTATIONS[peer]}" for peer in peers]
    yield f"float32 all-reduce on {result['ranks']} ranks, through {result['path']}\n"
    yield shell.table(
        "Latency, microseconds",
        [">size", *names, *(f">vs {IMPLEMENTATIONS[peer]}" for peer in rivals)],
        (
            [
                format_size(row["bytes"]),
                *(_number(row[f"{peer}_us"]) for peer in peers),
                *(f"{_number(row[f'{peer}_us'] / row['paddle_comm_us'])}x" for peer in rivals),
            ]
            for row in rows
        ),
    )
    yield shell.table(
        "Bandwidth, GB/s of each rank's tensor",
        [">size", *names, "same sum as gloo"],
        (
            [
                format_size(row["bytes"]),
                *(_number(row[f"{peer}_gb_per_s"]) for peer in peers),
                "yes" if row["agrees"] else "NO",
            ]
            for row in rows
        ),
    )
    if result.get("no_mpi"):
        yield f"Open MPI was not timed: {result['no_mpi']}"


def _compare(sizes: Sequence[int], with_mpi: bool) -> dict[str, Any]:
    from paddle_comm._trial.timing import compare  # loads Paddle

    return compare(sizes, with_mpi)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
