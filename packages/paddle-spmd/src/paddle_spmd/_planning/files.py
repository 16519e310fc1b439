"""Writes a file completely, or not at all."""

from pathlib import Path
from tempfile import TemporaryDirectory


def check_writable(path: Path) -> None:
    if not path.parent.is_dir() or path.is_dir():
        raise OSError(f"cannot write {path}: name a file in a folder that exists")


def write_atomically(path: Path, content: bytes) -> None:
    check_writable(path)
    try:
        if path.exists() and not path.is_file():  # such as a pipe, which must not be replaced
            path.write_bytes(content)
            return
        target = path.resolve()  # a symbolic link's target is replaced, and not the link
        with TemporaryDirectory(dir=target.parent, prefix=".paddle-spmd-") as folder:
            Path(folder, "new").write_bytes(content)
            Path(folder, "new").replace(target)
    except OSError as error:
        error.filename = str(path)  # a full disk names no file, and the temporary one is gone
        raise
