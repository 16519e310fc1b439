from collections.abc import Mapping

_MAX_SHOWN = 20


class RegistryError(RuntimeError):
    """A refusal. `problems` maps every path at fault to its cause; the message shows the first."""

    def __init__(self, summary: str, problems: Mapping[str, str] | None = None) -> None:
        self.summary = summary
        self.problems = dict(problems or {})
        lines = [f"{path}: {cause}" for path, cause in list(self.problems.items())[:_MAX_SHOWN]]
        if len(self.problems) > _MAX_SHOWN:
            lines.append(f"and {len(self.problems) - _MAX_SHOWN} more")
        super().__init__("\n  ".join([summary, *lines]))


class DamagedFileError(RegistryError):
    """A file is there and can be read, but it does not hold what it should."""
