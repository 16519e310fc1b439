"""The pytest plugin of every suite: the markers, the simulated GPUs, and seeded property tests.

It imports no framework, and needs no other plugin, since a GPU machine may have only pytest.
"""

import subprocess
import sys
from functools import cache
from importlib.util import find_spec

import pytest

from toolkit_testing import simulated_gpu

MARKERS = [
    "gpus(count): needs so many GPUs, and skips with fewer",
    "hardware: needs real GPUs, so `--simulate-gpus` leaves it out",
    "simulated: looks inside the simulated GPUs, so it runs only with `--simulate-gpus`",
    "hub: downloads a model from huggingface.co, so `nox -s quick` leaves it out",
    "slow: takes too long for `nox -s quick`",
]


def pytest_addoption(parser):
    parser.addoption(
        "--simulate-gpus", action="store_true", help="Run only the GPU tests, on simulated GPUs."
    )
    if not find_spec("pytest_timeout"):
        parser.addini("timeout", "Unused without pytest-timeout.")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    if early_config.known_args_namespace.simulate_gpus:  # before a conftest.py imports torch
        simulated_gpu.enable()


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if not find_spec("pytest_timeout"):
        config.addinivalue_line("markers", "timeout(seconds): unused without pytest-timeout")
    if find_spec("hypothesis"):  # the tests that need it still fail without it
        from hypothesis import settings

        settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
        settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _applies(item)])
    items[:] = filter(_applies, items)


def _applies(item):
    marks = {mark.name for mark in item.iter_markers()}
    if not simulated_gpu.is_enabled():
        return "simulated" not in marks
    return "simulated" in marks or ("gpus" in marks and "hardware" not in marks)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpus"):
        if (present := count_gpus()) < mark.args[0]:
            pytest.skip(f"needs {mark.args[0]} GPUs, and there are {present}")


@cache
def count_gpus():
    """Ask the driver, so that a framework which cannot use a GPU fails and does not skip."""
    if simulated_gpu.is_enabled():
        return simulated_gpu.DEVICE_COUNT
    program = (
        "from ctypes import *; cuda, count = CDLL('libcuda.so.1'), c_int(); "
        "cuda.cuInit(0); cuda.cuDeviceGetCount(byref(count)); print(count.value)"
    )
    # In a process of its own, since one that has started CUDA cannot fork.
    asked = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    return int(asked.stdout or 0)
