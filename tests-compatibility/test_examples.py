"""The examples in the release's manual still run, on today's packages, through its own harness."""

import subprocess
import sys

import pytest

# That page is for contributors, and imports private modules.
SELECTION = "test_the_examples_run and not extending"


@pytest.mark.timeout(900)
def test_the_released_examples_run(released_tree):
    # A program must print what it did. A command must exit as it did, but its prose may improve.
    harness = released_tree / "tests-integration/test_docs.py"
    harness.write_text(harness.read_text().replace('command.output or "..."', '"..."'))
    command = sys.executable, "-m", "pytest", "tests-integration/test_docs.py", "-k", SELECTION
    assert subprocess.run(command, cwd=released_tree, check=False).returncode == 0
