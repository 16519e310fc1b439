"""Writes one process's log file."""

import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from step_timer._events import log_format
from step_timer._events.settings import Settings

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)
_RENDEZVOUS_VARIABLES = ("MASTER_PORT", "PADDLE_MASTER")
_SPARE_HEADER_BYTES = 128
_MAX_COMMAND_CHARACTERS = 4000


def current_rank() -> tuple[int, int] | tuple[None, None]:
    """Return this process's rank and world size, if it is part of a distributed job."""
    dist: Any = sys.modules.get("torch.distributed")
    if hasattr(dist, "is_initialized") and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    for names in _RANK_VARIABLES:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            return int(rank), int(size)
    return None, None


def command_line(words: list[str]) -> str:
    import shlex

    text = shlex.join(words)
    return text if len(text) <= _MAX_COMMAND_CHARACTERS else f"{text[:_MAX_COMMAND_CHARACTERS]}..."


def append_note(path: str, note: Mapping[str, Any]) -> None:
    """Add a note to a file that another process has created, and may be writing to."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, log_format.note_line(note))
    finally:
        os.close(descriptor)


class LogWriter:
    """Appends each line in one unbuffered call, so that threads and workers can share the file."""

    def __init__(self, folder: str, started: float, settings: Mapping[str, Any]) -> None:
        from pathlib import Path  # these are slow to import
        from platform import node

        (rank, world_size), job = current_rank(), Settings.inherited().job
        self._written_names = 0
        label = "process" if rank is None else f"rank{rank}"
        parts = label, time.strftime("%Y%m%d-%H%M%S"), job, os.urandom(3).hex()
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.path = str(Path(folder, "-".join(filter(None, parts)) + log_format.SUFFIX))
        self._file = open(self.path, "ab", buffering=0)  # noqa: SIM115, PTH123
        self._header = {
            "format": log_format.FORMAT,
            "version": log_format.VERSION,
            "rank": rank,
            "world_size": world_size,
            "host": node(),
            "pid": os.getpid(),
            "parent": os.getppid(),
            "job": job,
            "rendezvous": next(filter(None, map(os.environ.get, _RENDEZVOUS_VARIABLES)), None),
            "command": command_line(sys.orig_argv),
            "opened": time.time(),
            "epoch": time.time() - time.perf_counter(),
            "started": started,
            **settings,
        }
        self._width = len(log_format.note_line(self._header)) + _SPARE_HEADER_BYTES
        self._write(log_format.note_line(self._header, self._width))

    def amend_header(self, changes: Mapping[str, Any]) -> None:
        """Overwrite the header, since a process may learn its rank after its log has opened."""
        header = self._header | dict(changes)
        line = log_format.note_line(header, self._width)
        if header != self._header and len(line) == self._width:
            self._header = header
            with open(self.path, "r+b", buffering=0) as file:  # noqa: PTH123
                file.write(line)

    def append(self, records: bytearray, names: list[str] | None = None) -> None:
        if names and len(names) > self._written_names:
            self.note({"names": names})
            self._written_names = len(names)
        self._write(log_format.records_line(records))

    def note(self, note: Mapping[str, Any]) -> None:
        self._write(log_format.note_line(note))

    def close(self, *, is_complete: bool, ending: Mapping[str, Any]) -> None:
        with self._file:
            if is_complete:
                self.note({"closed": True, **ending})

    def _write(self, data: bytes) -> None:
        while data:
            data = data[self._file.write(data) :]
