import os
from pathlib import Path

import pytest


@pytest.fixture(params=["closed pipe", "full disk"])
def broken_output(request):
    """A file to which every write fails, and the exit status that this should cause."""
    if request.param == "full disk":
        with Path("/dev/full").open("w") as file:
            yield file, 2
    else:
        reading, writing = os.pipe()
        os.close(reading)
        with os.fdopen(writing, "w") as file:
            yield file, 141
