"""Fixtures for ranks and for the CUDA library.

tests/gpu must run with only pytest and NumPy, and with no package installed.
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1]
SOURCES = [PACKAGE / "csrc/cuda/library.cu", PACKAGE / "tests/native/driver.cu"]

if find_spec("paddle_comm") is None:
    sys.path.append(str(PACKAGE / "src"))

from .ranks import Ranks, start_warm_parent  # noqa: E402


@pytest.fixture(scope="session")
def warm_parent():
    start_warm_parent()


@pytest.fixture(scope="session")
def shared_ranks(warm_parent):
    """`shared_ranks(size, function, *args)` runs a case on ranks that later cases reuse.

    The case must change global state only through `ranks.patch` or the environment.
    """
    jobs = {}

    def run(size, function, *args):
        return jobs.setdefault(size, Ranks(size)).run(function, *args)

    yield run
    for job in jobs.values():
        job.kill()


@pytest.fixture
def new_ranks(warm_parent):
    """Like `shared_ranks`, on ranks that are killed afterwards, so the case may change anything."""

    def run(size, function, *args):
        job = Ranks(size)
        try:
            return job.run(function, *args)
        finally:
            job.kill()

    return run


@pytest.fixture(scope="session")
def backend_ranks(warm_parent):
    """Like `shared_ranks`, under `paddle_comm.enable`, as `backend_ranks(hosts, function, *args)`.

    `hosts` has a letter for each rank: "aa" is two ranks on one host, and "ab" is two hosts.
    """
    jobs = {}

    def run(hosts, function, *args):
        return jobs.setdefault(hosts, Ranks(len(hosts), hosts)).run(function, *args)

    yield run
    for job in jobs.values():
        job.kill()


@pytest.fixture
def new_backend_ranks(warm_parent):
    """Like `backend_ranks`, on ranks that are killed afterwards."""

    def run(hosts, function, *args, **options):
        job = Ranks(len(hosts), hosts, **options)
        try:
            return job.run(function, *args)
        finally:
            job.kill()

    return run


@pytest.fixture(scope="session")
def host_library(tmp_path_factory):
    """The CUDA library, compiled for the CPU against the emulation of CUDA."""
    emulation = f"-I{PACKAGE / 'tests/native/host_cuda'}"
    return _compile(tmp_path_factory, "c++", "-O1", "-fPIC", "-pthread", emulation, "-xc++")


@pytest.fixture(scope="session")
def cuda_library(tmp_path_factory):
    return _compile(tmp_path_factory, "nvcc", "-O3", "-Xcompiler=-fPIC", "-arch=native")


def _compile(folders, *command):
    path = folders.mktemp("kernels") / "kernels.so"
    options = ["-std=c++17", "-shared", f"-I{PACKAGE / 'csrc'}", "-o", path]
    subprocess.run([*command, *options, *SOURCES], check=True)
    return path
