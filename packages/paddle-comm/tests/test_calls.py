"""Invalid arguments raise an error that names the cause, and leave the communicator usable."""

from itertools import product

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from paddle_comm import Communicator

from .groups import on_hosts
from .tensors import assert_same, ones


def lazy_weight():
    with paddle.LazyGuard():
        return paddle.nn.Linear(2, 2).weight


def trainable(tensor):
    tensor.stop_gradient = False
    return tensor


def repeat_row(x):
    return x.as_strided([2, 3], [0, 1])


NORM = "all_reduce_rms_norm"
# Each case has a method, a function from a [2, 3] tensor to its arguments, and the message.
INVALID_CALLS = {
    "bool": ("all_reduce", lambda x: [ones(2, dtype="bool")], r"all_reduce on bool\[2\]: cast it"),
    "integer average": ("all_reduce", lambda x: [x.astype("int32"), "avg"], "average needs floats"),
    "unknown op": ("reduce", lambda x: [x, 0, "xor"], "one of sum, avg, max, min, prod, not 'xor'"),
    "splits of the wrong sum": ("all_to_all", lambda x: [x, [2, 1]], "must add up"),
    "a negative split": ("all_to_all", lambda x: [x, [1, 1], [3, -1]], "0 or more"),
    "too few splits": ("all_to_all", lambda x: [x, [2]], "for each of the 2 ranks"),
    "destination out of range": ("gather", lambda x: [x, -1], "from 0 to 1, not -1"),
    "uneven scatter": ("scatter", lambda x: [x, 0, 1], "multiple of the 2 ranks"),
    "scatter of nothing": ("scatter", lambda x: [None], "needs the full tensor on rank src"),
    "send to self": ("send", lambda x: [x, dist.get_rank()], "must be another rank"),
    "recv from nobody": ("recv", lambda x: [x, 2], "from 0 to 1, not 2"),
    "negative size": ("empty", lambda x: [[2, -1]], "each 0 or more"),
    "a size that is a float": ("empty", lambda x: [[2.5]], "cannot be interpreted as an integer"),
    "list": ("all_reduce", lambda x: [[1.0]], "not list"),
    "ndarray": ("all_reduce", lambda x: [x.numpy()], "not ndarray"),
    "sparse": ("all_reduce", lambda x: [x.to_sparse_coo(2)], "not sparse"),
    "lazy": ("all_reduce", lambda x: [lazy_weight()], "no memory yet"),
    "zero stride": ("all_reduce", lambda x: [repeat_row(x)], "share memory"),
    "uneven all_to_all": ("all_to_all", lambda x: [ones(3)], "multiple of the 2 ranks"),
    "uneven reduce_scatter": (
        "reduce_scatter",
        lambda x: [x, "sum", 1],
        "dimension 1 must be a multiple of the 2 ranks",
    ),
    "scalar reduce_scatter": ("reduce_scatter", lambda x: [ones()], "no axis 0"),
    "named axis": ("all_gather", lambda x: [x, "last"], "cannot be interpreted as an integer"),
    "source out of range": ("broadcast", lambda x: [x, 2], "from 0 to 1, not 2"),
    "sliding windows": ("broadcast", lambda x: [ones(4).unfold(0, 2, 1)], "share memory"),
    "residual shape": (NORM, lambda x: [x, ones(3), ones(3)], r"residual must be float32\[2, 3\]"),
    "weight dtype": (NORM, lambda x: [x, x + 1, ones(3, dtype="float64")], "must be float32"),
    "residual is the tensor": (NORM, lambda x: [x, x, ones(3)], "memory of its own"),
    "views overlap": (NORM, lambda x: [x[:, 1:], x[:, :2], ones(2)], "memory of its own"),
    "weight inside residual": (NORM, lambda x: [x + 1, x, x[1]], "memory of its own"),
    "zero-stride residual": (NORM, lambda x: [x + 1, repeat_row(x), ones(3)], "share memory"),
    "negative epsilon": (NORM, lambda x: [x, x + 1, ones(3), -1], "epsilon must be"),
    "needs a gradient": (NORM, lambda x: [trainable(x + 1), x, ones(3)], "it has no gradient"),
}


def make_invalid_call(layout, case):
    method, make_arguments, message = INVALID_CALLS[case]
    x = ones(2, 3)
    with on_hosts(layout) as communicator:
        arguments = make_arguments(x)
        with pytest.raises((TypeError, ValueError), match=message):
            getattr(communicator, method)(*arguments)
        return communicator.all_reduce(x).sum().item()


@pytest.mark.parametrize("case", INVALID_CALLS)
@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_bad_input_on_every_rank_leaves_the_communicator_usable(shared_ranks, layout, case):
    assert shared_ranks(2, make_invalid_call, layout, case) == [12, 12]


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (lambda: ones(3, 2), r"out must be float32\[2, 3\], not float32\[3, 2\]"),
        (lambda: ones(2, 3, dtype="int32"), r"not int32\[2, 3\]"),
        (lambda: repeat_row(ones(2, 3)), "share memory"),
        (lambda: np.ones((2, 3), "f4"), "not ndarray"),
    ],
)
def test_out_must_fit_the_result(out, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Communicator().all_gather(ones(2, 3), out=out())


def test_the_fused_norm_takes_any_two_views_that_share_no_element():
    communicator, grid = Communicator(), np.arange(1, 25, dtype="f4").reshape(4, 6)
    rows = [np.s_[:2], np.s_[1:3], np.s_[2:], np.s_[::2], np.s_[1::2]]
    views = list(product(rows, [np.s_[:3], np.s_[2:5], np.s_[3:], np.s_[::2], np.s_[1::2]]))
    for first, second in product(views, views):
        base = paddle.to_tensor(grid)
        operands = base[first], base[second], paddle.ones([3])
        if np.shares_memory(grid[first], grid[second]):
            with pytest.raises(ValueError, match="memory of its own"):
                communicator.all_reduce_rms_norm(*operands)
        else:
            assert_same(communicator.all_reduce_rms_norm(*operands)[1], grid[first] + grid[second])
