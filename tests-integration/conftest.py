"""Imports neither framework, since an environment for GPUs has only one."""

import sys
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import pytest
from docs_runner import Runner

# The torch story also runs where the packages are not installed.
for package in "step-timer", "tensor-registry", "torch-optim-patch":
    sys.path.append(str(Path(__file__).parents[1] / "packages" / package / "src"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpus(2))])
def device(request):
    """Where a story's two ranks run."""
    return request.param


@pytest.fixture(scope="session")
def runner_for():
    """Return a function from a framework's name to a warm process that has imported it."""
    with ExitStack() as stack:
        yield cache(lambda framework: stack.enter_context(closing(Runner(framework))))
