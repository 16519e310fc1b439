"""Gets the stack of a process in which one call holds the GIL, and so stops the sampler too.

The process has `faulthandler` ready to dump its stacks at a signal, which needs no GIL. Reading a
stack that moves could crash it, so no timer sends that signal: one would also fire on resuming from
Ctrl-Z. A reader on the same host sends it, once it has seen the process run and yet stay silent. It
goes to the sampler's thread, where it interrupts no system call of the program's.
"""

import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

from step_timer._events import log_format
from step_timer._events.stack import Frame, Stack, is_users_file
from step_timer._runs.log_ends import Log, Stop

SIGNAL = getattr(signal, "SIGRTMAX", 2) - 2
"""It is 0 where there are no real-time signals."""

_CONFIRM_SECONDS, _DUMP_SECONDS = 1.5, 0.2
_MAX_DUMP_CHARACTERS = 1 << 20
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4}))")


def first_line(training_thread: int, samplers_native_thread: int) -> bytes:
    return f"{training_thread:#018x} {samplers_native_thread}\n".encode()


def add_stops(logs: list[Log]) -> None:
    """Give a stop to each log whose process is, or was last seen, in a call that holds the GIL."""
    unfinished = [log for log in logs if log.has_facts and not log.is_closed]
    silent = [log for log in unfinished if time.time() - log.end_time >= log.hang_after]
    running = [(log, _size(log)) for log in silent if _running_sampler(log)]
    if any(not _read(log)[2] for log, _ in running):
        time.sleep(_CONFIRM_SECONDS)
    for log, size in running:
        if _size(log) == size and (thread := _running_sampler(log)):
            with suppress(OSError):
                if _read(log)[2]:
                    os.utime(_dump_path(log))  # its time is when the stop was last seen
                else:
                    os.kill(thread, SIGNAL)
                    time.sleep(_DUMP_SECONDS)
    for log in silent:
        _add_stop(log)


def _dump_path(log: Log) -> Path:
    return log.path.with_suffix(log_format.DUMP_SUFFIX)


def _size(log: Log) -> int:
    with suppress(OSError):
        return log.path.stat().st_size
    return -1


def _read(log: Log) -> tuple[str, int, str]:
    """Return the two threads of `first_line`, and the dump."""
    with suppress(OSError, ValueError):
        if _dump_path(log).is_file():
            with _dump_path(log).open(encoding="utf-8", errors="replace") as file:
                training, sampling = file.readline(100).split()
                return training, int(sampling), file.read(_MAX_DUMP_CHARACTERS)
    return "", 0, ""


def _running_sampler(log: Log) -> int | None:
    """Return the sampler's thread, if the very process that writes this log can take the signal."""
    thread = _read(log)[1]
    with suppress(OSError, KeyError, ValueError):
        text = Path(f"/proc/{log.pid}/task/{thread}/status").read_text()
        status = dict(line.partition(":\t")[::2] for line in text.splitlines())
        is_awake = status["State"][:1] in ("R", "S")  # not suspended, and not stuck in a write
        is_handled = SIGNAL and int(status["SigCgt"], 16) >> (SIGNAL - 1) & 1
        dump = os.path.realpath(_dump_path(log))
        if is_awake and is_handled and dump in map(_target, Path(f"/proc/{log.pid}/fd").iterdir()):
            return thread
    return None


def _target(link: Path) -> str | None:
    with suppress(OSError):
        return str(link.readlink())
    return None


def _add_stop(log: Log) -> None:
    training, _, text = _read(log)
    try:
        until = _dump_path(log).stat().st_mtime
    except OSError:
        return
    if not text or until - log.end_time < log.hang_after:
        return
    dumped = text.partition(f"{training} (most recent")[2].partition("\n\n")[0]
    frames = [Frame(_unescape(file), int(n), name) for file, n, name in _FRAME.findall(dumped)]
    own = [frame for frame in frames if is_users_file(frame.file)]
    log.stop = Stop(
        since=log.stop.since if log.stop and not log.stop.is_over else log.end_time,
        until=until,
        stack=Stack(tuple(own or frames[:1])),
        steps=log.steps,
        holds_gil=True,
    )
    log.ended = until - log.epoch


def _unescape(text: str) -> str:
    """The dump spells each character outside ASCII as an escape."""
    return _ESCAPE.sub(lambda match: chr(int(match[1] or match[2], 16)), text)
