"""Runs training programs under `auto` and the simulated clock, each in a process of its own."""

import inspect
import io
import multiprocessing
import os
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

import step_timer
from step_timer._recorder import close_all

from . import clock

FAULTS = Path(__file__).parents[2] / "examples" / "faults"
SIMULATED_SITE = Path(__file__).with_name("site")

# A process that forks from one warm parent starts in a fraction of the time of a new one.
_PROCESSES = multiprocessing.get_context("forkserver")
_warm_modules = [
    "pytest",
    "step_timer._auto.instrumentation",
    "step_timer._analysis.summary",
    __name__,
]


def preload(frameworks):
    """Choose what the warm parent imports. It starts only when the first program is run."""
    if "torch" in frameworks:
        _warm_modules.extend(["torch", "torch._dynamo"])  # an optimizer would import the second
    if "paddle" in frameworks:
        _warm_modules.append("paddle")


@cache
def _start_warm_parent():
    _PROCESSES.set_forkserver_preload([f"{__package__}.warm_parent"])
    paths = filter(None, [os.environ.get("PYTHONPATH"), *sys.path])
    settings = {"WARM_MODULES": " ".join(_warm_modules), "PYTHONPATH": os.pathsep.join(paths)}
    with patch.dict(os.environ, settings):  # the server does not inherit `sys.path`
        forkserver.ensure_running()


def in_new_process(function, *args):
    _start_warm_parent()
    with ProcessPoolExecutor(1, _PROCESSES) as pool:
        return pool.submit(function, *args).result()


def timed(out, program, *args, framework="torch", has_ranks=False, **environment):
    """Return the report, and what the program returned or else printed."""
    environment["FRAMEWORK"] = framework
    output = in_new_process(_main, out, program, args, has_ranks, environment)
    return step_timer.report(out), output


def prepare(**environment):
    os.environ.update(environment)
    sys.path.insert(0, str(FAULTS))


def _main(out, program, args, has_ranks, environment):
    prepare(**environment)
    clock.install(has_ranks=has_ranks)
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()) as errors:
        step_timer.auto(out)
        result = program(*args)
        close_all()
    assert "step-timer:" not in errors.getvalue()
    return printed.getvalue() if result is None else result


def script(name):
    runpy.run_path(str(FAULTS / f"{name}.py"), run_name="__main__")


def line_of(source, marker):
    """Return the number of the line that ends with this comment, in a function or a file."""
    lines, first = (
        inspect.getsourcelines(source) if callable(source) else (source.read_text().split("\n"), 1)
    )
    (number,) = (n for n, line in enumerate(lines, first) if line.rstrip().endswith(f"# {marker}"))
    return number


def seconds(report):
    return {name: row["seconds"] for name, row in report["phases"].items() if row}


def assert_rank_1_straggles(report, phase):
    """Check a report on `straggler.py`, in which rank 1 loses 20 ms in each of 50 steps."""
    assert (report["steps"], report["ranks"], report["warnings"]) == (50, 2, [])
    (finding,) = report["findings"]
    assert (finding["kind"], finding["rank"], finding["phase"]) == ("straggler", 1, phase)
    assert abs(finding["seconds"] - 1.0) < 0.01
