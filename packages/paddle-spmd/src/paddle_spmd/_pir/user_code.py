"""Finds the line of the user's model that is being traced."""

import linecache
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

_NOT_THE_MODEL = "paddle", "paddle_spmd", "numpy", "decorator", "contextlib", "typing_extensions"


class UntraceableError(ValueError):
    """The running line cannot be traced. `explaining_errors` adds which line that is."""


def _is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_MODEL


def current_line() -> str:
    """Return the innermost line of the user's code that is running, as `model.py:12`."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if _is_users(frame):
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return "the model"


@contextmanager
def explaining_errors() -> Iterator[None]:
    """Name the user's line in an error that tracing causes. The model's own errors pass."""
    try:
        yield
    except Exception as error:
        frames = list(traceback.walk_tb(error.__traceback__))
        users = [(frame.f_code.co_filename, line) for frame, line in frames if _is_users(frame)]
        # These two are how code that needs a real tensor, or dynamic mode, fails on its own line.
        is_about_tracing = isinstance(error, AttributeError | TypeError) or "(at /paddle/" in str(
            error
        )
        if not users or (_is_users(frames[-1][0]) and not is_about_tracing):
            raise
        file, line = users[-1]
        source = linecache.getline(file, line).strip()
        kind = "" if isinstance(error, UntraceableError) else f"{type(error).__name__}: "
        raise ValueError(
            f"cannot trace {file}:{line}{source and f' (`{source}`)'}: {kind}{str(error).strip()}"
        ) from error
