"""Runs a user's program as if they had started it themselves."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import typer

from step_timer._cli import shell

_FORWARDED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_PARENT_DEATH_SIGNAL = 1  # an option of Linux's prctl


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


def run(command: list[str], environment: Mapping[str, str]) -> int:
    """Run the program, and return its exit status, or minus the signal that ended it."""
    try:
        child = subprocess.Popen(
            command, env={**os.environ, **environment}, close_fds=False, preexec_fn=_die_with_parent
        )
    except OSError as error:
        shell.refuse(f"cannot start {shell.escape(command[0])}: {error.strerror}.")

    def forward(number: int, _: object) -> None:
        if not (number in (signal.SIGINT, signal.SIGQUIT) and _is_in_the_foreground()):
            child.send_signal(number)

    earlier = {name: signal.signal(getattr(signal, name), forward) for name in _FORWARDED}
    try:
        return child.wait()
    finally:
        for name, handler in earlier.items():
            signal.signal(getattr(signal, name), handler)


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


def _is_in_the_foreground() -> bool:
    """Whether the terminal sends its signals to this process group, and so to the program too."""
    for stream in range(3):
        with suppress(OSError):
            return os.tcgetpgrp(stream) == os.getpgrp()
    return False


def _die_with_parent() -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PARENT_DEATH_SIGNAL, signal.SIGKILL)
