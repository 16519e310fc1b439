"""Draws the benchmark's result."""

import io
import os
from importlib.util import find_spec
from math import ceil
from pathlib import Path
from typing import Any

from paddle_comm._cli.bench import IMPLEMENTATIONS, format_size, measured_implementations

_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_TICKS = 6


def check(path: Path) -> None:
    """Raise `ValueError` if `save` would fail. Call this before the long benchmark."""
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise ValueError(f"{path} must be a file whose name ends in {', '.join(_SUFFIXES)}")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ValueError(f"{path.parent} is not a folder that can be written to")
    if find_spec("matplotlib") is None:
        raise ValueError("a plot needs matplotlib: pip install matplotlib")


def save(result: dict[str, Any], path: Path) -> None:
    """Write the plot atomically, so that a failure leaves any earlier file intact."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"float32 all-reduce on {result['ranks']} ranks, through {result['path']}")
    sizes = [row["bytes"] for row in result["sizes"]]
    panels = {"us": "Latency, µs", "gb_per_s": "Bandwidth, GB/s"}
    for position, (unit, label) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, 2, position, xscale="log", yscale="log", ylabel=label)
        for name in measured_implementations(result):
            values = [row[f"{name}_{unit}"] for row in result["sizes"]]
            axes.plot(
                sizes, values, "k:" if name == "memcpy" else "o-", label=IMPLEMENTATIONS[name]
            )
        ticks = sizes[:: ceil(len(sizes) / _MAX_TICKS)]
        axes.set_xticks(ticks, map(format_size, ticks))
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
    axes.legend()

    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower())
    temporary = path.with_name(f".paddle-comm-{os.getpid()}")
    try:
        temporary.write_bytes(image.getvalue())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
