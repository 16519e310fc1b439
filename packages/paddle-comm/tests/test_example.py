from pathlib import Path

import pytest

from .launcher import launch

LLAMA = Path(__file__).parents[1] / "examples" / "llama.py"


@pytest.mark.parametrize(("ranks", "flags"), [(3, []), (2, ["--static"])])
def test_the_llama_example_gives_the_serial_tokens(tmp_path, ranks, flags):
    sizes = [f"--hidden={256 * ranks}", "--layers=2", "--vocabulary=96", "--batch=3", "--steps=6"]
    status, outputs = launch(tmp_path, ranks, LLAMA, *sizes, *flags)
    assert status == 0, outputs
    for output in outputs:
        assert f"{ranks} ranks, through shared memory" in output
        assert "All tokens equal the serial model's." in output
        tokens = output.partition("The first sequence:")[2].splitlines()[0].split()
        assert len(set(tokens)) > 1
