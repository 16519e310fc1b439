"""Times the all-reduce beside gloo, Open MPI and a memcpy."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import RenderableType

from paddle_comm._cli import shell
from paddle_comm._trial.ranks import run_ranks

DEFAULT_SIZES = "4K,64K,1M,16M"
IMPLEMENTATIONS = {
    "paddle_comm": "paddle-comm",
    "gloo": "gloo",
    "mpi": "Open MPI",
    "memcpy": "memcpy",
}

_FLOAT32_BYTES = 4
_MAX_BYTES = 1 << 30
_MAX_SIZES = 32
_UNIT_BYTES = {None: 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
# A space separates sizes only before a number, since "4 KiB" is one size.
_SEPARATOR = re.compile(r"[,;]|\s(?=[\d.])")
_SIZE = re.compile(r"(?P<number>\d{1,12}(?:\.\d{1,12})?)\s*(?:(?P<unit>[kmg])i?)?b?")


def parse_sizes(text: str) -> list[int]:
    """Return the distinct sizes in a text such as "512, 4K, 1.5 MiB", in bytes and in order."""
    sizes = set()
    for item in filter(None, map(str.strip, _SEPARATOR.split(text))):
        match = _SIZE.fullmatch(item.lower())
        if not match:
            raise ValueError(f"{item!r} is not a size. Write sizes as in {DEFAULT_SIZES}")
        size = float(match["number"]) * _UNIT_BYTES[match["unit"]]
        if size % _FLOAT32_BYTES or not 0 < size <= _MAX_BYTES:
            raise ValueError(f"{item!r} must be a multiple of 4 bytes, from 4 bytes to 1G")
        sizes.add(int(size))
    if not 0 < len(sizes) <= _MAX_SIZES:
        raise ValueError(f"give 1 to {_MAX_SIZES} sizes, as in {DEFAULT_SIZES}")
    return sorted(sizes)


def format_size(size: int) -> str:
    """Format a number of bytes in the largest unit that divides it."""
    units = (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1))
    return next(f"{size // factor} {unit}" for unit, factor in units if size % factor == 0)


def run(ranks: int, sizes: Sequence[int], *, with_mpi: bool = True) -> dict[str, Any]:
    """Start the ranks, and return each size's latencies and bandwidths."""
    result: dict[str, Any] = run_ranks(ranks, _compare, sizes, with_mpi)[0]
    for row in result["sizes"]:
        for name in measured_implementations(result):
            row[f"{name}_gb_per_s"] = row["bytes"] / row[f"{name}_us"] / 1e3
    return result


def measured_implementations(result: dict[str, Any]) -> list[str]:
    return [name for name in IMPLEMENTATIONS if f"{name}_us" in result["sizes"][0]]


def render(result: dict[str, Any]) -> Iterator[RenderableType]:
    measured, rows = measured_implementations(result), result["sizes"]
    baselines = [name for name in measured if name in ("gloo", "mpi")]
    headers = [f">{IMPLEMENTATIONS[name]}" for name in measured]
    yield f"float32 all-reduce on {result['ranks']} ranks, through {result['path']}\n"
    yield shell.table(
        "Latency, microseconds",
        [">size", *headers, *(f">vs {IMPLEMENTATIONS[name]}" for name in baselines)],
        (
            [
                format_size(row["bytes"]),
                *(_format_number(row[f"{name}_us"]) for name in measured),
                *(_format_speedup(row, name) for name in baselines),
            ]
            for row in rows
        ),
    )
    yield shell.table(
        "Bandwidth, GB/s of each rank's tensor",
        [">size", *headers, "same sum as gloo"],
        (
            [
                format_size(row["bytes"]),
                *(_format_number(row[f"{name}_gb_per_s"]) for name in measured),
                "yes" if row["agrees"] else "NO",
            ]
            for row in rows
        ),
    )
    if result.get("no_mpi"):
        yield f"Open MPI was not timed: {result['no_mpi']}"


def _compare(sizes: Sequence[int], with_mpi: bool) -> dict[str, Any]:
    from paddle_comm._trial.timing import compare  # This imports Paddle, so only ranks do it.

    return compare(sizes, with_mpi)


def _format_speedup(row: dict[str, Any], baseline: str) -> str:
    return _format_number(row[f"{baseline}_us"] / row["paddle_comm_us"]) + "x"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
