"""The package's exceptions."""

from collections.abc import Mapping

_MAX_SHOWN = 20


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
        lines = [_escape(line) for line in summary.split("\n")]
        for path, cause in list(self.problems.items())[:_MAX_SHOWN]:
            lines.append(_escape(f"  {path}: {cause}"))
        if len(self.problems) > _MAX_SHOWN:
            lines.append(f"  and {len(self.problems) - _MAX_SHOWN} more")
        super().__init__("\n".join(lines))


class DamagedFileError(RegistryError):
    """A file exists and is readable, but its contents are corrupt or incomplete."""


def _escape(line: str) -> str:
    """Replace each character that is not printable with its Python escape."""
    if line.isprintable():
        return line
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
