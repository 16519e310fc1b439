"""examples/generate.py, as a user runs it."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples/generate.py"


@pytest.mark.hub
def test_a_pretrained_model_generates_the_serial_tokens_on_three_ranks():
    command = [sys.executable, "-m", "paddle_comm", "run", "--ranks", "3", EXAMPLE]
    command += ["Why is the sky blue?", "--tokens", "24"]  # Its 22nd token is a close choice.
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-5000:]
    assert "Rayleigh scattering" in done.stdout
    assert "All 24 tokens equal the serial model's" in done.stdout
