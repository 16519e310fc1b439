import sys
from pathlib import Path

import pytest

# The GPU tests also run where the package is not installed.
sys.path.append(str(Path(__file__).parents[1] / "src"))

from .transports import TRANSPORTS


@pytest.fixture(params=TRANSPORTS)
def transfer(request):
    """Each way to make a target equal to a source in this process."""
    return TRANSPORTS[request.param]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpus(1))])
def device(request):
    return request.param
