"""Turns a user's mistake into a message and the exit status 2."""

from collections.abc import Iterator
from contextlib import contextmanager

from paddle_spmd._cli import shell
from paddle_spmd._private import UnsupportedPaddleError


@contextmanager
def refusing(*, but: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    """Report the errors that bad input causes, except `but`, which is a finding."""
    try:
        yield
    except but:
        raise
    except (ValueError, OSError, ModuleNotFoundError, UnsupportedPaddleError) as error:
        shell.refuse(error)
