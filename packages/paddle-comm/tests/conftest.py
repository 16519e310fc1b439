"""tests/gpu must run with only pytest and NumPy, and no package installed."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1]
SOURCES = [PACKAGE / "csrc/cuda/library.cu", PACKAGE / "tests/native/driver.cu"]

if find_spec("paddle_comm") is None:
    sys.path.append(str(PACKAGE / "src"))


@pytest.fixture(scope="session")
def host_library(tmp_path_factory):
    """The CUDA library's source, compiled against the stand-in for CUDA."""
    stand_in = f"-I{PACKAGE / 'tests/native/host_cuda'}"
    return _compile(tmp_path_factory, "c++", "-O1", "-fPIC", "-pthread", stand_in, "-xc++")


@pytest.fixture(scope="session")
def cuda_library(tmp_path_factory):
    return _compile(tmp_path_factory, "nvcc", "-O3", "-Xcompiler=-fPIC", "-arch=native")


def _compile(folders, *command):
    path = folders.mktemp("kernels") / "kernels.so"
    options = ["-std=c++17", "-shared", f"-I{PACKAGE / 'csrc'}", "-o", path]
    subprocess.run([*command, *options, *SOURCES], check=True)
    return path
