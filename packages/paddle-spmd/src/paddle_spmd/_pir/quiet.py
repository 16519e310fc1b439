"""Silences Paddle's warnings and its C++ log."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_STDERR = 2


@contextmanager
def quiet() -> Iterator[None]:
    """Drop warnings and standard error. Paddle's C++ log has no switch once it is loaded."""
    sys.stderr.flush()
    original = os.dup(_STDERR)
    try:
        with Path(os.devnull).open("wb") as nowhere, warnings.catch_warnings(action="ignore"):
            os.dup2(nowhere.fileno(), _STDERR)
            yield
    finally:
        sys.stderr.flush()
        os.dup2(original, _STDERR)
        os.close(original)
