import gc
import sys
from importlib import import_module
from pathlib import Path

import pytest

# The GPU tests also run where the package is not installed.
sys.path.append(str(Path(__file__).parents[1] / "src"))

FRAMEWORKS = ["torch", "paddle"]


def pytest_addoption(parser):
    parser.addoption(
        "--framework",
        choices=FRAMEWORKS,
        help="The framework that this environment holds. By default, both are tested. The tests "
        "that need no framework run with torch, and are left out with paddle.",
    )


def _chosen_frameworks(config):
    chosen = config.getoption("--framework")
    return [chosen] if chosen else FRAMEWORKS


def _framework_of(item):
    """A test needs the framework that its file's name ends with, or that it is given."""
    suffix = item.path.stem.rpartition("_")[2]
    if suffix in FRAMEWORKS:
        return suffix
    return item.callspec.params.get("framework_name") if hasattr(item, "callspec") else None


def pytest_ignore_collect(collection_path, config):
    others = set(FRAMEWORKS).difference(_chosen_frameworks(config))
    return collection_path.name.endswith(tuple(f"_{name}.py" for name in others)) or None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from the frameworks' modules, which it would only scan."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_generate_tests(metafunc):
    if "framework_name" in metafunc.fixturenames:
        metafunc.parametrize("framework_name", _chosen_frameworks(metafunc.config))


def pytest_collection_modifyitems(config, items):
    if config.getoption("--framework") == "paddle":
        config.hook.pytest_deselected(items=[item for item in items if not _framework_of(item)])
        items[:] = [item for item in items if _framework_of(item)]


@pytest.fixture(scope="session", autouse=True)
def _preload_only_the_selected_frameworks(request):
    from .support import programs

    programs.preload({_framework_of(item) for item in request.session.items})


@pytest.fixture
def framework(framework_name):
    return import_module(framework_name)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpus(1))])
def device(request):
    return request.param
