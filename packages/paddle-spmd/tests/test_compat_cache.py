"""A cached answer of `compat` is never given to a different query."""

import numpy as np
import pytest

from paddle_spmd import compat

MESH = compat.ProcessMesh([[0, 1], [2, 3]])


def spec(shape=(8, 8), dims=((0,), (1,)), partial=None):
    return compat.DistTensorSpec(shape, compat.TensorDistAttr(dims, MESH, partial))


def infer(name, *arguments):
    return compat.get_phi_spmd_rule(name).infer_forward(*arguments)[1][0]


@pytest.mark.parametrize(
    ("name", "valid", "equal_but_invalid"),
    [
        pytest.param("softmax", [spec(), 1], [spec(), 1.0], id="number"),
        pytest.param("transpose", [spec(), [1, 0]], [spec(), [1.0, 0]], id="list"),
        pytest.param("transpose", [spec(), (1, 0)], [spec(), (True, False)], id="tuple"),
        pytest.param("relu", [spec()], [spec(shape=[8.0, 8])], id="shape"),
        pytest.param("concat", [[spec()], 0], [spec(), 0], id="nesting"),
    ],
)
def test_a_valid_query_does_not_answer_for_an_invalid_one(name, valid, equal_but_invalid):
    infer(name, *valid)
    with pytest.raises(ValueError, match=name):
        infer(name, *equal_but_invalid)


class Tensor:
    """Like Paddle's, it is hashable although its contents can change."""

    def __init__(self, contents):
        self.contents = contents

    def __setitem__(self, index, items):
        self.contents[index] = items

    def numpy(self):
        return np.array(self.contents)

    def tolist(self):
        return self.contents


@pytest.mark.parametrize("kind", [list, np.array, Tensor])
def test_an_attribute_that_changes_is_read_again(kind):
    perm = kind([0, 1])
    assert infer("transpose", spec(), perm).dims_mapping == [0, 1]
    perm[:] = [1, 0]
    assert infer("transpose", spec(), perm).dims_mapping == [1, 0]


def test_changing_an_answer_does_not_change_the_next():
    x = spec(dims=[[0], []], partial={1: "SUM"})
    infer("transpose", x, [1, 0]).partial_status.clear()
    assert infer("transpose", x, [1, 0]).partial_status == {1: "SUM"}


def test_a_repeated_query_is_answered_from_the_cache():
    infer("transpose", spec(), [1, 0])
    hits = compat._cached_answer.cache_info().hits
    infer("transpose", spec(), [1, 0])
    assert compat._cached_answer.cache_info().hits == hits + 1


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("multi_dims_mapping", [0, 1]),
        ("multi_dims_mapping", [[[0]], []]),
        ("partial_status", {0: "MEDIAN"}),
    ],
)
def test_a_malformed_attr_is_explained(field, value):
    x = spec(dims=[[], []])
    setattr(x.dist_attr, field, value)
    with pytest.raises(ValueError, match="relu: expected lists of mesh dimensions"):
        infer("relu", x)
