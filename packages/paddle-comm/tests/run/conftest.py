"""Runs the real command, on programs that the tests write."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

import pytest

# Ranks order their steps with files, so that no test depends on the machine's speed.
PRELUDE = """\
import atexit, json, os, signal, subprocess, sys, time

rank = int(os.environ["PADDLE_TRAINER_ID"])

def announce(name, pid=None):
    with open(f"{name}.{os.getpid()}", "w") as file:
        file.write(str(pid or os.getpid()))
    os.rename(file.name, name)

def wait_for(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.01)

def wait_for_exit(name):
    wait_for(name)
    with open(name) as file:
        pid = file.read()
    while os.path.exists(f"/proc/{pid}"):
        time.sleep(0.01)

"""


def state_of(pid):
    """Return Linux's letter for the state of a process, or None if it has ended."""
    with suppress(FileNotFoundError, ProcessLookupError):
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        return None if state in "ZX" else state
    return None


def wait_until(condition):
    """pytest's timeout ends a wait that would not."""
    while not condition():
        time.sleep(0.01)


class Launcher:
    def __init__(self, folder):
        self.folder, self.started = folder, []

    def start(self, program, *options, arguments=(), **settings):
        """Start `paddle-comm run OPTIONS program.py ARGUMENTS`, in a session of its own."""
        (self.folder / "program.py").write_text(PRELUDE + dedent(program))
        return self.start_words(*options, "program.py", *arguments, **settings)

    def start_words(self, *words, env=None, **settings):
        command = [sys.executable, "-m", "paddle_comm", "run", *map(str, words)]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        left_out = "OMP_NUM_THREADS", "PYTHONUNBUFFERED"
        environment = {name: value for name, value in os.environ.items() if name not in left_out}
        defaults = {"cwd": self.folder, "text": True, "preexec_fn": restore_signals, **pipes}
        process = subprocess.Popen(
            command, env=environment | (env or {}), start_new_session=True, **defaults | settings
        )
        self.started.append(process)
        return process

    def run(self, *words, **settings):
        return finish(self.start(*words, **settings))

    def pids(self, *names):
        """Wait until the program has announced each name."""
        paths = [self.folder / name for name in names]
        wait_until(lambda: all(path.exists() for path in paths))
        return [int(path.read_text()) for path in paths]


def restore_signals():
    """Undo what nohup, or a shell's `&`, did to pytest."""
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP:
        signal.signal(number, signal.SIG_DFL)


def finish(process, typed=None):
    output, errors = process.communicate(typed)
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


@pytest.fixture
def launcher(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    for process in launcher.started:
        with process:
            process.kill()
