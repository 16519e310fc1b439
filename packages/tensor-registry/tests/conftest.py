import pytest

from .transports import TRANSPORTS


@pytest.fixture(params=TRANSPORTS)
def transfer(request):
    """Each way to make a target equal to a source in this process."""
    return TRANSPORTS[request.param]
