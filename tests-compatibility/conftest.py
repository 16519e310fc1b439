"""These tests compare today's packages with an earlier release, which they take from git."""

import subprocess
import sys
from pathlib import Path

import pytest

RELEASE = "4f5d4a1"  # 0.1.0
# paddle-comm stores nothing, so its release need not be built.
WRITERS = "paddle-spmd", "step-timer", "tensor-registry", "torch-optim-patch"


@pytest.fixture(scope="session")
def released_tree(tmp_path_factory):
    tree, root = tmp_path_factory.mktemp("release"), Path(__file__).parents[1]
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=root)
    subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
    return tree


@pytest.fixture(scope="session")
def released_site(released_tree, tmp_path_factory):
    """A folder in which the release is installed. It uses this environment's other libraries."""
    site = tmp_path_factory.mktemp("site")
    install = "uv", "pip", "install", "--no-deps", "--no-sources", f"--python={sys.executable}"
    packages = [released_tree / "packages" / name for name in WRITERS]
    subprocess.run([*install, f"--target={site}", *packages], check=True)
    return site
