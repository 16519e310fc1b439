"""The Llama example, run as a script on ranks that have already joined."""

import io
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from .ranks import patch

LLAMA = Path(__file__).parents[1] / "examples" / "llama.py"


def run_llama(arguments):
    patch.setattr(sys, "argv", [str(LLAMA), *arguments])
    with redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(LLAMA), run_name="__main__")
    return output.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "flags"), [(3, []), (2, ["--static"])], ids=["eager", "static"])
def test_the_llama_example_gives_the_serial_tokens(new_ranks, ranks, flags):
    sizes = [f"--hidden={256 * ranks}", "--layers=2", "--vocabulary=96", "--batch=3", "--steps=6"]
    for output in new_ranks(ranks, run_llama, [*sizes, *flags]):
        assert f"{ranks} ranks, through shared memory" in output
        assert "All tokens equal the serial model's." in output
        tokens = output.partition("The first sequence:")[2].splitlines()[0].split()
        assert len(set(tokens)) > 1
