"""Runs training programs under `auto`, each in a process of its own."""

import gc
import io
import multiprocessing
import os
import runpy
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import step_timer
from step_timer._recorder import close_all

FAULTS = Path(__file__).parents[1] / "examples" / "faults"

# Processes that fork from one warm parent start in a fraction of the time of new ones.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["pytest", "torch", "torch._dynamo", "paddle"])


def timed(out, program, *args, framework="torch", **environment):
    """The report, and what the program returned or else printed."""
    with ProcessPoolExecutor(1, _PROCESSES) as pool:
        result = pool.submit(_main, out, program, args, environment | {"FRAMEWORK": framework})
        output = result.result()
    return step_timer.report(out), output


def _main(out, program, args, environment):
    gc.freeze()  # a full collection over two frameworks would be a fault of its own
    os.environ.update(environment)
    sys.path.insert(0, str(FAULTS))
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()) as errors:
        step_timer.auto(out)
        result = program(*args)
        close_all()
    assert "step-timer:" not in errors.getvalue()
    return printed.getvalue() if result is None else result


def script(name):
    runpy.run_path(str(FAULTS / f"{name}.py"), run_name="__main__")


def command(*arguments, cwd=None, **environment):
    return subprocess.run(
        [sys.executable, "-m", "step_timer", *map(str, arguments)],
        env=os.environ | environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        check=False,
    )


def seconds(report):
    return {name: row["seconds"] for name, row in report["phases"].items() if row}
