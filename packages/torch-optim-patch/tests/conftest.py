import inspect
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

# The GPU tests also run where the package is not installed.
sys.path.append(str(Path(__file__).parents[1] / "src"))

from torch_optim_patch._trial import ranks as trial_ranks

from .gpu_ranks import Nccl
from .rank_pool import RankPool


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "on_ranks(count): the test's body runs on each rank, over NCCL if it is marked `gpus`",
    )


def pytest_collection_finish(session):
    """Import what the selected tests need once, in the process that all ranks fork from."""
    markers = {mark.name for item in session.items for mark in item.iter_markers()}
    trial_ranks.PRELOAD += ["pytest", "triton.runtime.interpreter"]
    if "slow" in markers:
        trial_ranks.PRELOAD += ["bitsandbytes", "torchao.optim", "pytorch_optimizer"]
    trainers = {
        "hugging_face": ["transformers.trainer", "transformers.models.llama.modeling_llama"],
        "lightning": ["lightning"],
        "torchtitan": ["torchtitan.components.optimizer"],
    }
    for word, modules in trainers.items():
        if any(item.name.startswith(f"test_{word}") for item in session.items):
            trial_ranks.PRELOAD += modules
    if "hub" in markers:
        trial_ranks.PRELOAD += ["accelerate", "transformers.models.gpt2.modeling_gpt2"]


@pytest.fixture(scope="session", autouse=True)
def ranks():
    """`ranks(world_size, function, *args)` runs on ranks that the tests share.

    A test that changes a library for the whole process needs a pool of its own, or `run_ranks`.
    """
    with closing(RankPool()) as pool:
        yield pool


@pytest.fixture(scope="session")
def other_ranks():
    """A second pool, so that a checkpoint is loaded by other processes than those that saved it."""
    with closing(RankPool()) as pool:
        yield pool


@pytest.fixture(scope="session", autouse=True)
def gpu_ranks():
    """As `ranks`, with one GPU for each rank, and a group that has only NCCL."""
    with closing(RankPool(Nccl)) as pool:
        yield pool


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if (mark := pyfuncitem.get_closest_marker("on_ranks")) is None:
        return None
    test, fixtures = pyfuncitem.obj, pyfuncitem.funcargs
    arguments = {name: fixtures[name] for name in inspect.signature(test).parameters}
    pool = fixtures["gpu_ranks" if pyfuncitem.get_closest_marker("gpus") else "ranks"]
    pool(mark.args[0], partial(test, **arguments))
    return True
