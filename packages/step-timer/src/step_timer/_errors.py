import sys
from contextlib import suppress


class LogError(ValueError):
    """A folder holds nothing that can be reported on."""


def complain(message: str) -> None:
    """Tell of a fault in the timer. Not by `warnings`, whose filters could make it an error."""
    with suppress(Exception):
        print(f"step-timer: {message}", file=sys.stderr, flush=True)
