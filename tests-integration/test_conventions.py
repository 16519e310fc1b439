"""What the five packages promise alike."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGES = Path(__file__).parents[1] / "packages"
FRAMEWORKS = {
    "torch-optim-patch": {"torch"},
    "tensor-registry": {"torch"},
    "paddle-comm": {"paddle"},
    "paddle-spmd": {"paddle"},
    "step-timer": {"torch", "paddle"},
}
each_package = pytest.mark.parametrize("package", FRAMEWORKS)


def module_of(package):
    return package.replace("-", "_")


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False)


@each_package
def test_importing_loads_no_command_library(package):
    program = f"import sys, {module_of(package)}; print(*sys.modules)"
    loaded = run(sys.executable, "-c", program).stdout.split()
    assert module_of(package) in loaded
    assert not {"typer", "rich"}.intersection(loaded)


@each_package
def test_it_imports_no_sibling_and_no_other_framework(package):
    imported = set()
    for source in (PACKAGES / package / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    watched = {"torch", "paddle", *map(module_of, FRAMEWORKS)}
    assert imported & watched == FRAMEWORKS[package] | {module_of(package)}


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        pytest.param("*/src/*/_cli/shell.py", 5, id="shell"),
        pytest.param("*/src/*/_frameworks.py", 5, id="frameworks"),
        pytest.param("*/src/*/_loader.py", 3, id="loader"),
        pytest.param("*/src/*/_trial/launch.py", 2, id="launch"),
        pytest.param("*/LICENSE", 5, id="licence"),
    ],
)
def test_the_copies_of_a_shared_file_are_equal(pattern, count):
    copies = [path.read_text() for path in PACKAGES.glob(pattern)]
    assert copies == [copies[0]] * count
