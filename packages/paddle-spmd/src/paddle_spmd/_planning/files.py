"""Writes a file whole, or not at all."""

from pathlib import Path
from tempfile import TemporaryDirectory


def check_writable(*paths: Path) -> None:
    for path in paths:
        if not path.parent.is_dir() or path.is_dir():
            raise OSError(f"cannot write {path}: name a file in a folder that exists")


def write_atomically(path: Path, content: bytes) -> None:
    check_writable(path)
    if path.exists() and not path.is_file():  # such as a pipe, which must not be replaced
        path.write_bytes(content)
        return
    path = path.resolve()  # a link stays a link
    with TemporaryDirectory(dir=path.parent, prefix=".paddle-spmd-") as folder:
        Path(folder, "new").write_bytes(content)
        Path(folder, "new").replace(path)
