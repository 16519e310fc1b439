"""Runs a program that gets stuck under `step-timer run`, with the real clock and sampler."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress

from .commands import STEP_TIMER


@contextmanager
def running(folder, program, *arguments, command=(*STEP_TIMER, "run", "--hang-after=1")):
    """Yield the process, in a group of its own that is killed at the end."""
    (folder / "train.py").write_text(program)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    line = [*command, "train.py", *arguments]
    with subprocess.Popen(line, cwd=folder, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def announcement(process, words=""):
    """Wait for the timer to say this. On a busy machine it may first take start-up for a hang."""
    for line in process.stderr:
        if line.startswith("step-timer: the job may hang") and words in line:
            return line
    raise AssertionError("the program ended, and no hang was announced")
