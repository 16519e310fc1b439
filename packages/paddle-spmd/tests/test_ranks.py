"""The tests' own rank pool tells a failure from a result, and recovers from it."""

import os
import threading

import paddle
import paddle.distributed as dist
import pytest

from tests.ranks import RankError

pytestmark = pytest.mark.slow


def count_ranks():
    total = paddle.ones([1])
    dist.all_reduce(total)
    return total.item()


def both_raise():
    raise ValueError("on both ranks")


def one_raises():
    if dist.get_rank() == 1:
        raise ValueError("on one rank")


def one_dies():
    if dist.get_rank() == 1:
        os._exit(3)


def hang():
    threading.Event().wait()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (both_raise, "ValueError: on both ranks"),
        (one_raises, "ValueError: on one rank"),
        (one_dies, "a rank died with exit code 3"),
    ],
    ids=["both_raise", "one_raises", "one_dies"],
)
def test_the_pool_reports_a_failure_and_recovers(two_ranks, function, message):
    with pytest.raises(RankError, match=f"^{message}$"):
        two_ranks.run(function)
    assert two_ranks.run(count_ranks) == [2, 2]


def test_a_hang_is_a_timeout(two_ranks):
    with pytest.raises(TimeoutError, match="a rank hung"):
        two_ranks.run(hang, timeout=0)
