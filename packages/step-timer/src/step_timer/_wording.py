"""How times, ranks and lines of code are written in a sentence."""

import os
from collections.abc import Sequence

_MAX_LISTED = 8


def duration(seconds: float) -> str:
    rounds_to_a_second = seconds >= 0.9995
    return f"{seconds:,.1f} s" if rounds_to_a_second else f"{1e3 * seconds:.3g} ms"


def size(count: float) -> str:
    if abs(count) >= 1e9:
        return f"{count / 1e9:,.2f} GB"
    return f"{count / 1e6:.3g} MB" if abs(count) >= 1e6 else f"{count / 1e3:.3g} kB"


def listed(numbers: Sequence[int]) -> str:
    shown = ", ".join(map(str, numbers[:_MAX_LISTED]))
    hidden = len(numbers) - _MAX_LISTED
    return f"{shown} and {hidden:,} more" if hidden > 0 else shown


def place(frame: tuple[str, int, str] | None) -> str:
    """Name a line by its file's name alone. A report's `where` has the whole path."""
    if frame is None:
        return "a line that is not known"
    file, line, function = frame
    inside = "" if function == "<module>" else f" in {function}"
    return f"{os.path.basename(file)}:{line}{inside}"  # noqa: PTH119


def printable(text: str) -> str:
    """Escape control characters, since names come from users' programs and logs."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
