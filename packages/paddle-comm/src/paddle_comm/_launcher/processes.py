"""Linux's means of keeping track of a tree of processes."""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36

_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent exits, even in another session."""
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def children() -> list[int]:
    """Return the children that this process may signal. No id is reused until it is reaped."""
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):  # noqa: PTH208
        with suppress(OSError, IndexError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            if int(fields[1]) == os.getpid():
                os.kill(pid, 0)
                found.append(pid)
    return found


def reap() -> Iterator[tuple[int, int]]:
    """Yield the id and status of each child that has exited."""
    with suppress(ChildProcessError):
        while (exited := os.waitpid(-1, os.WNOHANG))[0]:
            yield exited[0], os.waitstatus_to_exitcode(exited[1])


def kill_descendants() -> None:
    """Kill one generation after another. This needs `adopt_orphans`."""
    while pids := children():
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for pid in pids:
            os.waitpid(pid, 0)


def signal_pipe() -> int:
    """Return a descriptor that yields a byte, its number, for each signal that has a handler."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    return reader
