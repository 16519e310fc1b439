"""These tests need an environment of their own, which `nox -s paddleformers` makes.

They have the ranks of tests/conftest.py, from a parent that has imported PaddleFormers too, and can
import that folder's helpers, as in `from tests.ranks import patch`.
"""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1]))

from tests.conftest import backend_ranks, new_backend_ranks, new_ranks, shared_ranks  # noqa: F401

from tests import ranks

MODELS = "llama", "ernie4_5", "phi3", "gemma3_text"


@pytest.fixture(scope="session")
def warm_parent():
    ranks.PRELOAD += [f"paddleformers.transformers.{name}.modeling" for name in MODELS]
    ranks.PRELOAD.append("paddleformers.trainer.trainer")
    ranks.start_warm_parent()
