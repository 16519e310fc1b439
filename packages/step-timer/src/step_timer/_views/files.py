"""Writes an output file without ever leaving a partial one."""

import os
from collections.abc import Iterable
from pathlib import Path


def write_atomically(path: Path, parts: Iterable[str]) -> None:
    """Replace the file once it is complete. After a failure, the earlier file is untouched."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
        with path.open("w", encoding="utf-8") as file:
            file.writelines(parts)
        return
    draft = path.with_name(f".{path.name[:40]}.{os.getpid()}.partial")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.writelines(parts)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
