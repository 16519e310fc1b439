import inspect
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

# The GPU tests also run where the package is not installed.
sys.path.append(str(Path(__file__).parents[1] / "src"))

from torch_optim_patch._trial import ranks as trial_ranks

from .rank_pool import RankPool

# Import these once, in the process that all ranks fork from.
trial_ranks.PRELOAD += ["bitsandbytes", "pytest", "torchao.optim", "triton.runtime.interpreter"]


def pytest_configure(config):
    config.addinivalue_line("markers", "on_ranks(count): the test's body runs on each gloo rank")


@pytest.fixture(scope="module", autouse=True)
def ranks():
    """`ranks(world_size, function, *args)` runs on ranks that the module's tests share."""
    with closing(RankPool()) as pool:
        yield pool


@pytest.fixture(scope="module")
def other_ranks():
    """A second pool, so that a checkpoint is loaded by other processes than those that saved it."""
    with closing(RankPool()) as pool:
        yield pool


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if (mark := pyfuncitem.get_closest_marker("on_ranks")) is None:
        return None
    test, fixtures = pyfuncitem.obj, pyfuncitem.funcargs
    arguments = {name: fixtures[name] for name in inspect.signature(test).parameters}
    fixtures["ranks"](mark.args[0], partial(test, **arguments))
    return True
