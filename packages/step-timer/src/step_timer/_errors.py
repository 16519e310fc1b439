"""The package's exceptions, and how the timer reports a failure of its own."""

import sys
from contextlib import suppress


class LogError(ValueError):
    """A folder cannot be read, or holds no log that can be reported on."""


class MissingMarkError(KeyError):
    """`StepTimer.profile` was called on a step that lacks one of its five marks."""

    def __str__(self) -> str:
        """Format the error without the quotes that `KeyError` would add.

        Returns:
            The message, which names the missing marks.
        """
        return str(self.args[0])


def print_warning(message: str) -> None:
    """Report a failure of the timer. A filter could turn `warnings.warn` into an exception."""
    with suppress(Exception):
        print(f"step-timer: {message}", file=sys.stderr, flush=True)
