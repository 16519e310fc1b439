"""The parametrizations that several test files share."""

import pytest

forward_and_training = pytest.mark.parametrize(
    "training",
    [pytest.param(False, id="forward"), pytest.param(True, id="training", marks=pytest.mark.slow)],
)


def cases(argument_names, table):
    """Parametrizes a test by a dict that maps each test id to the test's arguments."""
    return pytest.mark.parametrize(argument_names, list(table.values()), ids=list(table))
