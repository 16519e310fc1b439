import sys
from importlib import import_module
from pathlib import Path

import pytest

# The GPU tests also run where the package is not installed.
sys.path.append(str(Path(__file__).parents[1] / "src"))


def pytest_addoption(parser):
    parser.addoption(
        "--framework",
        choices=["torch", "paddle"],
        help="The framework that this environment holds. By default, both are tested.",
    )


def _frameworks(config):
    chosen = config.getoption("--framework")
    return [chosen] if chosen else ["torch", "paddle"]


def pytest_ignore_collect(collection_path, config):
    others = {"torch", "paddle"}.difference(_frameworks(config))
    return collection_path.name.endswith(tuple(f"_{name}.py" for name in others)) or None


@pytest.fixture
def framework(request):
    return import_module(request.param)


def pytest_generate_tests(metafunc):
    if "framework" in metafunc.fixturenames:
        metafunc.parametrize("framework", _frameworks(metafunc.config), indirect=True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpus(1))])
def device(request):
    return request.param
