"""These tests need an environment of their own, which `nox -s paddleformers` makes.

They run on PaddleFormers 1.2, and on 0.4, whose Qwen and GLM models need no PaddleFleet. They
can import the helpers of tests/, and have its ranks.
"""

import sys
from importlib.metadata import version
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from tests.conftest import four_ranks, two_ranks  # noqa: F401

from tests import ranks

ranks.PRELOADED_MODULES[:] = ["paddle", "pytest", "paddleformers.transformers.model_utils"]

if version("paddleformers").startswith("0."):  # `tune` prints the settings of release 1
    collect_ignore = ["test_settings.py"]
