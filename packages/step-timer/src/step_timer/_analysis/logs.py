"""Finds the logs of a folder's latest run, and reads them even if they are live or damaged."""

import binascii
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from step_timer._errors import LogError
from step_timer._events import log_format
from step_timer._events.flops import Flops

Array = np.ndarray[Any, Any]
RECORD = np.dtype([("kind", "u1"), ("value", "<f8")])

_HEADER_LIMIT = 1 << 16
_TAIL_BYTES = 1 << 20
_MAX_RANKS = 1 << 20
_MAX_STEPS = 1 << 40
MAX_SECONDS = 1e12
"""A time of a larger magnitude is taken for damage."""
_SKEW_SECONDS = 2.0
"""How far two hosts' clocks may disagree when their logs are assigned to a run."""
_LINE_START = re.compile(rb"g[A-P]")  # STEPS_BEFORE, in base64


@dataclass(kw_only=True)
class Log:
    """A log's header, and the step and time at which it ends."""

    path: Path
    rank: int | None
    world_size: int | None
    host: str
    opened: float
    epoch: float
    """Adding this to the log's times turns them into seconds since 1970."""
    started: float
    flops: Flops
    measured: list[str]
    steps: int = 0
    ended: float = 0.0
    is_closed: bool = False

    @property
    def label(self) -> str:
        return "the process" if self.rank is None else f"rank {self.rank}"


@dataclass
class Run:
    folder: Path
    logs: list[Log]
    """One log for each rank, in order."""
    warnings: list[str] = field(default_factory=list)


def find(location: str | os.PathLike[str]) -> Run:
    """Open the latest run's logs in a folder, or one log. Raise `LogError` if there is none."""
    folder = Path(os.path.expanduser(location))  # noqa: PTH111 (Path's method raises for "~name")
    try:
        files = [folder] if folder.is_file() else sorted(folder.iterdir())
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise LogError(f"cannot read {folder}: {cause}. Name a folder given to --out.") from None
    logs, warnings = [], []
    for path in files:
        if path.name.endswith(log_format.SUFFIX) and not path.name.startswith("."):
            try:
                logs.append(_open(path))
            except (OSError, LogError) as error:
                warnings.append(f"{path.name} was left out: {error}.")
    if not logs:
        raise LogError(" ".join([f"{folder} holds no readable log.", *warnings, _hint(folder)]))
    latest = _latest(logs)
    if len(latest) < len(logs):
        warnings.append(f"Logs of earlier runs were left out: {len(logs) - len(latest)}.")
    return Run(folder, latest, warnings)


def _hint(folder: Path) -> str:
    with suppress(OSError):
        if inner := next(folder.glob(f"*/*{log_format.SUFFIX}"), None):
            return f"Try {inner.parent}."
    return "A process writes one once it has made an optimizer step."


def _latest(logs: list[Log]) -> list[Log]:
    """Return the newest log, and the latest log of each other rank that overlaps it in time."""
    newest = max(logs, key=lambda log: log.opened)
    launched = newest.epoch + newest.started
    by_rank = {}
    for log in sorted(logs, key=lambda log: log.opened):
        skew = 0.0 if log.host == newest.host else _SKEW_SECONDS
        if log.world_size == newest.world_size and log.epoch + log.ended > launched - skew:
            by_rank[log.rank] = log
    by_rank[newest.rank] = newest
    return sorted(by_rank.values(), key=lambda log: log.rank or 0)


def _open(path: Path) -> Log:
    """Read only the header and the last valid line."""
    if not path.is_file():
        raise LogError("it is not a file")
    with path.open("rb") as file:
        log = _parse_header(path, file.readline(_HEADER_LIMIT))
        size, reach = os.fstat(file.fileno()).st_size, _TAIL_BYTES
        while True:
            file.seek(max(size - reach, 0))
            lines = file.read(reach).replace(b"\r", b"").split(b"\n")[1:]
            log.is_closed = b'{"closed": true}' in lines[-3:]
            last = next(filter(len, map(_valid_records, reversed(lines[:-1]))), None)
            if last is not None or reach >= size:
                break
            reach *= 8
    log.ended = log.started
    if last is not None:
        kinds, values = last["kind"], last["value"]
        log.steps = int(values[0]) + int((kinds == log_format.STEP).sum())
        log.ended = float(values[kinds < log_format.STEPS_BEFORE][-1])
        if log.steps > size:
            raise LogError("it claims more steps than it could hold")
    return log


def _parse_header(path: Path, line: bytes) -> Log:
    try:
        header = json.loads(line)
        if header["format"] != log_format.FORMAT:
            raise ValueError
        if header["version"] > log_format.VERSION:
            raise LogError(f"it has version {header['version']:g}, so upgrade step-timer")
        rank, size = header["rank"], header["world_size"]
        if (rank, size) != (None, None) and not 0 <= int(rank) == rank < size <= _MAX_RANKS:
            raise ValueError
        opened, epoch, started = (float(header[key]) for key in ("opened", "epoch", "started"))
        if not all(abs(value) < MAX_SECONDS for value in (opened, epoch, started)):
            raise ValueError
        return Log(
            path=path,
            rank=None if rank is None else int(rank),
            world_size=None if rank is None else int(size),
            host=str(header["host"]),
            opened=opened,
            epoch=epoch,
            started=started,
            flops=Flops.validated(*(header["flops"][key] for key in Flops._fields)),
            measured=list(map(str, header["measured"])),
        )
    except LogError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError):
        raise LogError("its header is cut off or damaged") from None


def read(log: Log, warnings: list[str]) -> tuple[Array, list[str]]:
    """Return the records of the valid lines, and the phases' names. Append to `warnings`."""
    try:
        data = log.path.read_bytes()
    except OSError as error:
        raise LogError(f"cannot read {log.path}: {error.strerror}.") from None
    if b"\r" in data[:_HEADER_LIMIT]:
        data = data.replace(b"\r\n", b"\n")
    end = data.rfind(b"\n") + 1
    if data[end:].strip():
        warnings.append(f"The last line of {log.label}'s log is cut off, and was left out.")
    names: list[str] = []
    blocks, damaged = [], 0
    for block in _blocks(data, end):
        if block[0] == ord("{"):
            names = _names(bytes(block), names)
            continue
        records = _decode(block)
        if not _are_valid(records):  # decode line by line, to find the damaged ones
            lines = [_valid_records(line) for line in bytes(block).split(b"\n") if line.strip()]
            damaged += sum(1 for line in lines if not len(line))
            records = np.concatenate([np.empty(0, RECORD), *lines])
        blocks.append(records)
    # They are joined as bytes, since NumPy copies unaligned records one field at a time.
    records = np.frombuffer(b"".join(block.data for block in blocks), RECORD)
    if damaged:
        warnings.append(f"Damaged lines of {log.label}'s log were left out: {damaged}.")
    return records, names


def _blocks(data: bytes, end: int) -> Iterator[memoryview]:
    """Yield each JSON line, and each run of base64 lines between them."""
    view, start = memoryview(data), data.find(b"\n") + 1
    while 0 < start < end:
        brace = data.find(b"{", start, end)
        line = end if brace < 0 else data.rfind(b"\n", start - 1, brace) + 1
        stop = line if line > start else data.find(b"\n", start) + 1
        yield view[start:stop]
        start = stop


def _names(line: bytes, known: list[str]) -> list[str]:
    try:
        names = json.loads(line).get("names")
    except (ValueError, RecursionError):
        return known
    return (
        [str(name) for name in names[: log_format.MAX_NAMES]] if isinstance(names, list) else known
    )


def _decode(text: bytes | memoryview) -> Array:
    try:
        return np.frombuffer(binascii.a2b_base64(text), RECORD)
    except ValueError:
        return np.empty(0, RECORD)


def _valid_records(line: bytes) -> Array:
    is_plausible = len(line) % log_format.RECORD_CHARACTERS == 0 and _LINE_START.match(line)
    records = _decode(line if is_plausible else b"")
    return records if _are_valid(records) else records[:0]


def _are_valid(records: Array) -> bool:
    """Whether these are complete lines with known kinds, in which time and steps never go back."""
    kinds, values = np.ascontiguousarray(records["kind"]), records["value"]
    starts = np.flatnonzero(kinds == log_format.STEPS_BEFORE)
    if not len(starts) or starts[0] or starts[-1] + 2 >= len(kinds):
        return False
    if (
        kinds.max() > max(log_format.PAUSES.values())
        or (kinds[starts + 1] != log_format.TIME_BEFORE).any()
    ):
        return False
    if (kinds[starts + 2] >= log_format.STEPS_BEFORE).any():
        return False
    times = values[(kinds < log_format.STEPS_BEFORE) | (kinds == log_format.TIME_BEFORE)]
    return _rises(values[starts], 0, _MAX_STEPS) and _rises(times, -MAX_SECONDS, MAX_SECONDS)


def _rises(values: Array, low: float, high: float) -> bool:
    return bool(low <= values[0] and values[-1] < high and (values[1:] >= values[:-1]).all())
