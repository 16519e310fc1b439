"""Imports point down the layers that each package's pyproject.toml lists, and form no cycle."""

import graphlib
import os
import subprocess
import sys
from pathlib import Path

import grimp
import pytest
from docs_reference import PACKAGES, ROOT

MOST_LOOSE_MODULES = 12

TOY_SETTINGS = """
[tool.importlinter]
root_package = "toy"

[[tool.importlinter.contracts]]
name = "Layers"
type = "layers"
containers = ["toy"]
exhaustive = true
layers = ["_top", "_left | _right"]
"""


def layer_faults(project):
    """Return import-linter's report, or nothing if the layers hold."""
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    environment = os.environ | {"PYTHONPATH": str(project / "src")}
    result = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    return result.stdout + result.stderr if result.returncode else ""


def find_cycle(module):
    """Return the modules of an import cycle. One inside a layer passes import-linter."""
    graph = grimp.build_graph(module, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_point_down_and_every_module_is_listed(package):
    project = ROOT / "packages" / package
    settings = (project / "pyproject.toml").read_text()
    assert "exhaustive = true" in settings
    assert "ignore" not in settings.partition("[tool.importlinter]")[2].partition("\n[tool.")[0]
    assert not (faults := layer_faults(project)), faults


@pytest.mark.parametrize("package", PACKAGES)
def test_there_is_no_import_cycle(package):
    assert find_cycle(package.replace("-", "_")) == []


@pytest.mark.parametrize("package", PACKAGES)
def test_few_private_modules_are_loose(package):
    loose = [path.name for path in ROOT.glob(f"packages/{package}/src/*/_[!_]*.py")]
    assert len(loose) <= MOST_LOOSE_MODULES, f"move some into a layer's folder: {loose}"


def make_toy(folder, changes):
    (folder / "pyproject.toml").write_text(TOY_SETTINGS)
    files = dict.fromkeys(["__init__", "_left/__init__", "_left/a", "_left/b", "_right"], "")
    for name, text in (files | {"_top": "import toy._left.a"} | changes).items():
        path = folder / "src/toy" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        pytest.param({"_left/b": "def f():\n    import toy._top"}, "toy._left.b", id="upward"),
        pytest.param({"_right": "from toy._left import a"}, "toy._right", id="sideways"),
        pytest.param({"_stray": ""}, "toy._stray", id="unlisted"),
    ],
)
def test_a_planted_layer_fault_is_found(changes, named, tmp_path):
    make_toy(tmp_path, {})
    assert layer_faults(tmp_path) == ""
    make_toy(tmp_path, changes)
    assert named in layer_faults(tmp_path)


def test_a_planted_cycle_inside_a_layer_is_found(tmp_path, monkeypatch):
    make_toy(tmp_path, {"_left/a": "import toy._left.b", "_left/b": "import toy._left.a"})
    monkeypatch.syspath_prepend(tmp_path / "src")
    assert set(find_cycle("toy")) == {"toy._left.a", "toy._left.b"}
