"""The package's exceptions, and its warning."""

import inspect
import warnings
from collections.abc import Mapping

_MAX_SHOWN = 20
_INTERNAL = ("tensor_registry.", "contextlib")


class RegistryError(RuntimeError):
    """The error that this package raises for bad input, a mismatch or a failed transfer.

    The message has the summary and the first 20 problems, one on each line. Paths can come from
    files and from other processes, so the message shows their control characters as text.

    Args:
        summary: What went wrong, and what to do about it.
        problems: The cause for each path at fault.

    Attributes:
        summary: The message without its list of paths.
        problems: Maps every path at fault to its cause. It is empty if no path is at fault.

    Example:
        ```python
        import torch
        import tensor_registry

        try:
            tensor_registry.copy({"cache": torch.ones(2)}, {"cache": torch.ones(3)})
        except tensor_registry.RegistryError as error:
            print(error.problems["['cache']"])  # float32[2] in the source, float32[3] in the target
        ```
    """

    def __init__(self, summary: str, problems: Mapping[str, str] | None = None) -> None:
        self.summary = summary
        self.problems = dict(problems or {})
        super().__init__(_message(summary, self.problems))


class DamagedFileError(RegistryError):
    """A file exists and is readable, but its contents are corrupt or incomplete."""


class RegistryWarning(UserWarning):
    """The warning that a call may not do all that its caller expects.

    A transfer warns before its first write. With `strict=True` it raises `RegistryError` instead.

    Args:
        summary: What may be wrong, and what to do about it.
        problems: The cause for each path, pattern or file in doubt.

    Attributes:
        summary: The message without its list of paths.
        problems: Maps everything in doubt to its cause.

    Example:
        ```python
        import warnings

        import torch
        import tensor_registry

        source, target = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        source.tp_rank, target.tp_rank = 0, 1
        with warnings.catch_warnings(record=True) as caught:
            tensor_registry.copy(source, target)
        print(caught[0].message.problems)  # {'tp_rank': '0 in the source, 1 in the target'}
        ```
    """

    def __init__(self, summary: str, problems: Mapping[str, str] | None = None) -> None:
        self.summary = summary
        self.problems = dict(problems or {})
        super().__init__(_message(summary, self.problems))


def warn(summary: str, problems: Mapping[str, str]) -> None:
    """Issue a `RegistryWarning` at the user's line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(_INTERNAL):
        frame, level = frame.f_back, level + 1
    warnings.warn(RegistryWarning(summary, problems), stacklevel=level)


def _message(summary: str, problems: Mapping[str, str]) -> str:
    lines = [_escape(line) for line in summary.split("\n")]
    for path, cause in list(problems.items())[:_MAX_SHOWN]:
        lines.append(_escape(f"  {path}: {cause}"))
    if len(problems) > _MAX_SHOWN:
        lines.append(f"  and {len(problems) - _MAX_SHOWN} more")
    return "\n".join(lines)


def _escape(line: str) -> str:
    """Replace each character that is not printable with its Python escape."""
    if line.isprintable():
        return line
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
