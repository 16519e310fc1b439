"""Writes one rank's log file."""

import os
import sys
import time
from binascii import b2a_base64
from collections.abc import Mapping
from typing import Any

from step_timer._events import log_format

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)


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


class LogWriter:
    """Appends without buffering, so that the log of a live or killed run has complete lines."""

    def __init__(self, folder: str, started: float, settings: Mapping[str, Any]) -> None:
        from pathlib import Path  # these are slow to import
        from platform import node

        rank, world_size = current_rank()
        self._written_names = 0
        label = "process" if rank is None else f"rank{rank}"
        name = f"{label}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}{log_format.SUFFIX}"
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._file = Path(folder, name).open("xb", buffering=0)  # noqa: SIM115
        header = {"format": log_format.FORMAT, "version": log_format.VERSION}
        header |= {"rank": rank, "world_size": world_size, "host": node(), "opened": time.time()}
        header |= {"epoch": time.time() - time.perf_counter(), "started": started}
        self._write_json({**header, **settings})

    def append(self, names: list[str], records: bytearray) -> None:
        if len(names) > self._written_names:
            self._write_json({"names": names})
            self._written_names = len(names)
        self._write(b2a_base64(records))

    def close(self, *, is_complete: bool) -> None:
        with self._file:
            if is_complete:
                self._write_json({"closed": True})

    def _write_json(self, value: Mapping[str, Any]) -> None:
        import json

        self._write(json.dumps(value).encode() + b"\n")

    def _write(self, data: bytes) -> None:
        while data:
            data = data[self._file.write(data) :]
