"""The pytest plugin of every suite: the markers, and seeded property tests.

It imports no framework, and needs no other plugin, since a GPU machine may have only pytest.
"""

import subprocess
import sys
from functools import cache
from importlib.util import find_spec

import pytest

MARKERS = [
    "gpus(count): needs so many GPUs, and skips with fewer",
    "hub: downloads a model from huggingface.co, so `nox -s quick` leaves it out",
    "slow: takes too long for `nox -s quick`",
]


def pytest_addoption(parser):
    if not find_spec("pytest_timeout"):
        parser.addini("timeout", "Unused without pytest-timeout.")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if not find_spec("pytest_timeout"):
        config.addinivalue_line("markers", "timeout(seconds): unused without pytest-timeout")
    if find_spec("hypothesis"):  # the tests that need it still fail without it
        from hypothesis import settings

        settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
        settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpus"):
        if (present := count_gpus()) < mark.args[0]:
            pytest.skip(f"needs {mark.args[0]} GPUs, and there are {present}")


@cache
def count_gpus():
    """Ask the driver, so that a framework which cannot use a GPU fails and does not skip."""
    program = (
        "from ctypes import *; cuda, count = CDLL('libcuda.so.1'), c_int(); "
        "cuda.cuInit(0); cuda.cuDeviceGetCount(byref(count)); print(count.value)"
    )
    # In a process of its own, since one that has started CUDA cannot fork.
    asked = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    return int(asked.stdout or 0)
