"""Loads the object that a user names on the command line.

The packages are independent, so each holds a copy of this file. A test keeps the copies equal.
"""

import os
import runpy
import sys
import traceback
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any


def load(name: str) -> Any:
    """Return the object at `MODULE:NAME`, `MODULE.NAME` or `FILE.py:NAME`.

    As under `python`, the user's code can import from the file's folder, or else the current one.

    Raises:
        ValueError: The name has none of these forms, or the code called `sys.exit`. Any other
            error of the user's code passes through.
    """
    source, _, attribute = (part.strip() for part in name.rpartition(":"))
    attribute = attribute.removesuffix("()")
    if not source and (attribute.endswith(".py") or "." not in attribute):
        raise ValueError("write it as MODULE:NAME or FILE.py:NAME")
    try:
        if source.endswith(".py"):
            return attrgetter(attribute)(_run_file(source))
        _search_first(Path.cwd())
        # `resolve_name` alone would refuse a module such as `my-model`, which does import.
        return attrgetter(attribute)(import_module(source)) if source else resolve_name(attribute)
    except SystemExit as stop:
        frame = traceback.extract_tb(stop.__traceback__)[-1]
        raise ValueError(
            f"{frame.filename}:{frame.lineno} called sys.exit({stop.code!r}) during the import. "
            'Put a script\'s own work under `if __name__ == "__main__":`'
        ) from None


def _run_file(source: str) -> SimpleNamespace:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises for an unknown user)
    _search_first(path.resolve().parent)
    # The default run name, unlike the file's stem, cannot hide a module that the file imports.
    return SimpleNamespace(**runpy.run_path(str(path)))


def _search_first(folder: Path) -> None:
    if sys.path[:1] != [str(folder)]:
        sys.path.insert(0, str(folder))
