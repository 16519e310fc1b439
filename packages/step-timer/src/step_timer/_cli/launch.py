"""Runs a user's program as if they had started it themselves."""

import os
import shutil
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import typer

from step_timer._cli import shell

_FORWARDED = [
    getattr(signal, f"SIG{name}") for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2")
]
_POLL_SECONDS = 0.05
_PARENT_DEATH_SIGNAL = 1  # an option of Linux's prctl

_WITNESS = """
import os, signal, time
while number := os.read(0, 1):
    if number[0] not in signal.sigpending():
        time.sleep(0.05)
    has_it = number[0] in signal.sigpending()
    has_it and signal.sigwait(number)
    os.write(1, bytes([has_it]))
"""
"""A process of our group that blocks the signals, and tells whether one was sent to it too."""


class Outcome(NamedTuple):
    pid: int
    status: int
    """The exit status, or minus the signal that ended the program."""
    was_signalled: bool


def command_for(words: list[str], is_module: bool) -> list[str]:
    """Return the command line that runs a script, a module or an executable."""
    if not words:
        shell.refuse("name a program: step-timer run --out DIR script.py ARGS, or -m module ARGS.")
    if is_module:
        return [sys.executable, "-m", *words]
    first, *arguments = words
    shown = shell.escape(first)
    if first.startswith("-"):
        shell.refuse(f"run has no option {shown}. Put Python's own after `python`.")
    if first.startswith("~"):
        first = str(shell.expand_path(first))
    if not first.endswith(".py"):
        # An executable beside this Python, such as torchrun, shares its environment.
        program = shutil.which(first, path=Path(sys.executable).parent) or shutil.which(first)
        if program:
            return [program, *arguments]
    if not os.path.exists(first):  # noqa: PTH110 (Path's method raises for a long name)
        shell.refuse(f"{shown} is neither a script nor a command. For a module, use -m {shown}.")
    return [sys.executable, first, *arguments]


def run(
    command: list[str], environment: Mapping[str, str], on_start: Callable[[], None]
) -> Outcome:
    """Run the program, and pass on the signals that were sent to this process alone.

    A terminal or a scheduler signals the whole group, which includes the program already.
    """
    received: deque[int] = deque()
    was_signalled = False
    heeded = [number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN]
    earlier = {n: signal.signal(n, lambda number, _: received.append(number)) for n in heeded}
    try:
        with _start_witness() as witness:
            child = _start(command, environment)
            on_start()
            while child.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL_SECONDS)
                while received:
                    was_signalled, number = True, received.popleft()
                    if not _has_received(witness, number):
                        child.send_signal(number)
        return Outcome(child.pid, child.returncode, was_signalled)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _start(command: list[str], environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(
            command, env={**os.environ, **environment}, close_fds=False, preexec_fn=_die_with_parent
        )
    except OSError as error:
        shell.refuse(f"cannot start {shell.escape(command[0])}: {error.strerror}.")


def _start_witness() -> "subprocess.Popen[bytes]":
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)  # which it inherits
    try:
        command, pipe = [sys.executable, "-I", "-S", "-c", _WITNESS], subprocess.PIPE
        return subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def _has_received(witness: "subprocess.Popen[bytes]", number: int) -> bool:
    assert witness.stdin
    assert witness.stdout
    with suppress(OSError):
        witness.stdin.write(bytes([number]))
        return witness.stdout.read(1) == b"\x01"
    return False


def exit_as(status: int) -> NoReturn:
    """End this process as the program ended: with its exit status, or by its signal."""
    if status < 0:
        import resource

        sys.stderr.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # keep only the program's core dump
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    raise typer.Exit(status if status >= 0 else 128 - status)


def _die_with_parent() -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PARENT_DEATH_SIGNAL, signal.SIGKILL)
