import gc
import sys
from pathlib import Path

import pytest
import torch

# The GPU tests also run where the package is not installed.
sys.path.append(str(Path(__file__).parents[1] / "src"))

from . import gpus
from .ranks import SharedRanks, preload_for
from .transports import TRANSPORTS


def pytest_collection_finish(session):
    preload_for(session.items)
    torch.set_num_threads(1)  # idle OpenMP threads spin, which costs more than these tensors do
    gc.freeze()  # full collections then skip the frameworks' own objects


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports objects that are still frozen at exit as leaks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    shared = SharedRanks(tmp_path_factory.mktemp("ranks"))
    yield shared
    shared.close()


@pytest.fixture(params=TRANSPORTS)
def transfer(request):
    """Each way to make a target equal to a source in this process."""
    return TRANSPORTS[request.param]


@pytest.fixture
def fast_kernel(monkeypatch):
    gpus.skip_the_interpreter(monkeypatch)


@pytest.fixture
def gpu_transfer(transfer, fast_kernel, monkeypatch):
    """Each way to make a target equal to a source, where either may be on a GPU."""
    if transfer is TRANSPORTS["nixl"]:
        gpus.let_nixl_read_the_gpus(monkeypatch)
    return transfer
