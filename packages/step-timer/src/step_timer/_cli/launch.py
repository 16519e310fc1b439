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

from step_timer._cli import shell

_FORWARDED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_PARENT_DEATH_SIGNAL = 1  # an option of Linux's prctl


def command_for(words: list[str], is_module: bool) -> list[str]:
    if not words:
        shell.refuse("name a program: step-timer run --out DIR script.py ARGS, or -m module ARGS.")
    if is_module:
        return [sys.executable, "-m", *words]
    first, beside = words[0], str(Path(sys.executable).parent)
    if first.startswith("-"):
        shell.refuse(f"run has no option {first}. Put Python's own after `python`.")
    program = (
        None if first.endswith(".py") else shutil.which(first, path=beside) or shutil.which(first)
    )
    if program:
        return [program, *words[1:]]
    if not os.path.exists(first):  # noqa: PTH110 (Path's raises for a long name)
        shell.refuse(f"{first} is neither a script nor a command. For a module, use -m {first}.")
    return [sys.executable, *words]


def run(command: list[str], environment: Mapping[str, str]) -> int:
    """The exit status, or minus the signal that ended it."""
    try:
        child = subprocess.Popen(
            command, env={**os.environ, **environment}, close_fds=False, preexec_fn=_die_with_parent
        )
    except OSError as error:
        shell.refuse(f"cannot start {command[0]}: {error.strerror}.")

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
    if status < 0:
        import resource

        sys.stderr.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the program's core is the one to keep
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)


def _is_in_the_foreground() -> bool:
    """If so, the terminal has sent its signal to the program too."""
    for stream in range(3):
        with suppress(OSError):
            return os.tcgetpgrp(stream) == os.getpgrp()
    return False


def _die_with_parent() -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PARENT_DEATH_SIGNAL, signal.SIGKILL)
