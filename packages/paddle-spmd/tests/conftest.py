"""The fixtures that several test files share.

Each test sends only its own work to a pool of ranks, and a pool starts only when a test uses it.
"""

import gc

import pytest

from paddle_spmd._rules import RULES


def pytest_collection_finish():
    # Importing Paddle creates many objects that live forever. Without this, the garbage collector
    # scans them again and again, here and in each forked child.
    gc.freeze()


@pytest.fixture
def restore_rules():
    """Undoes a test's changes to the registry of rules."""
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)


def _open_pool(world_size):
    from tests.ranks import RankPool  # It imports Paddle, which the tests of the rules do not need.

    pool = RankPool(world_size)
    yield pool
    pool.stop()


@pytest.fixture(scope="session")
def two_ranks():
    yield from _open_pool(2)


@pytest.fixture(scope="session")
def four_ranks():
    yield from _open_pool(4)


@pytest.fixture
def two_disposable_ranks():
    """Two ranks for one test only, which may corrupt their memory."""
    yield from _open_pool(2)
