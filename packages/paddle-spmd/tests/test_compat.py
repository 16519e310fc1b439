"""The contract that callers of Paddle's rules rely on, and agreement with Paddle's C++."""

import subprocess
import sys
from typing import NamedTuple

import pytest
from paddle import distributed
from paddle.base import core
from paddle.distributed.auto_parallel.static import dist_attribute

from paddle_spmd import compat

GRID = [[0, 1, 2, 3], [4, 5, 6, 7]]
OURS = compat, compat.ProcessMesh(mesh=GRID), compat.get_phi_spmd_rule
PADDLES = dist_attribute, distributed.ProcessMesh(GRID), core.get_phi_spmd_rule


class T(NamedTuple):
    shape: list
    mapping: list
    partial: tuple = ()


def ask(name, *arguments, backward=False, library=OURS):
    module, mesh, get_rule = library

    def convert(argument):
        if not isinstance(argument, T):
            return list(map(convert, argument)) if isinstance(argument, list) else argument
        attr = module.TensorDistAttr()
        attr.dims_mapping, attr.process_mesh = argument.mapping, mesh
        if argument.partial:
            attr._set_partial_dims(list(argument.partial))
        return module.DistTensorSpec(argument.shape, attr)

    def read(answer):
        if isinstance(answer, list | tuple):
            return type(answer)(map(read, answer))
        return (
            (answer.dims_mapping, answer._partial_dims())
            if answer._is_partial()
            else answer.dims_mapping
        )

    rule = get_rule(name)
    return read((rule.infer_backward if backward else rule.infer_forward)(*map(convert, arguments)))


def test_stack():
    inputs = [T([2, 4], [0, -1])] * 2
    answer = [[[0, -1], [0, -1]]], [[0, -1, -1]]
    assert ask("stack", inputs, -1) == answer
    assert ask("stack", inputs, T([2, 4, 2], [0, -1, -1]), -1, backward=True) == answer


def m(*mapping, partial=()):
    return T([8] * len(mapping), list(mapping), partial)


FORWARD = [
    ("stack", [m(0, -1), m(-1, 1)], 0),
    ("stack", [m(0, -1, partial=[1])] * 2, 1),
    ("concat", [m(0, -1), m(-1, -1)], 1),
    ("split", m(0, 1), [4, 4], 1),
    ("split_with_num", m(0, 1), 2, 0),
    ("add", m(0, -1), m(-1, 0)),
    ("add", m(0, 1), T([1, 8], [0, -1])),
    ("add", m(0, -1, partial=[1]), m(0, -1, partial=[1])),
    ("relu", m(0, 1)),
    ("scale", m(0, -1, partial=[1]), 2.0, 1.0, True),
    ("dropout", m(0, 1), T([], []), 0.5, False, "upscale_in_train", 0, False),
    ("where", m(0, -1), m(0, -1), m(-1, -1)),
    ("matmul", m(0, 1), m(1, -1), False, False),
    ("matmul", m(-1, 0), m(1, 0), False, False),
    ("matmul", m(-1, 0), m(-1, 0), False, False),
    ("matmul", m(0, 1, -1), m(-1, -1), True, True),
    ("transpose", m(0, -1, partial=[1]), [1, 0]),
    ("reshape", m(0, 1), [0, 4, 2]),
    ("reshape", m(0, 1), [0, 2, 4]),
    ("reshape", m(0, -1), [-1]),
    ("flatten", m(0, 1, -1), 1, 2),
    ("squeeze", T([1, 8], [-1, 0]), [0]),
    ("unsqueeze", m(0, 1), [1]),
    ("sum", m(0, 1), [1], False),
    ("softmax", m(0, 1), -1),
    ("layer_norm", m(0, 1, -1), m(1), m(-1), 1e-5, 2),
    ("embedding", m(0, -1), m(-1, 1), -1, False),
    ("triu", m(0, 1, -1), 0),
]
BACKWARD = [
    ("matmul", m(-1, 1), m(1, -1), m(0, -1), False, False),
    ("add", m(-1, -1), m(-1), m(0, 1)),
    ("reshape", m(-1, -1), T([8, 4, 2], [0, 1, -1]), [0, 4, 2]),
    ("split_with_num", m(-1, -1), [T([8, 4], [0, -1])] * 2, 2, 1),
    ("softmax", m(-1, -1), m(0, 1), -1),
]


@pytest.mark.parametrize("query", FORWARD)
def test_forward_agrees_with_paddle(query):
    assert ask(*query) == ask(*query, library=PADDLES)


@pytest.mark.parametrize("query", BACKWARD)
def test_backward_agrees_with_paddle(query):
    assert ask(*query, backward=True) == ask(*query, backward=True, library=PADDLES)


def test_sizes_that_are_not_known():
    assert ask("reshape", T([-1, 8], [0, 1]), [0, 4, 2]) == ([[0, -1]], [[0, -1, -1]])
    assert ask("add", T([-1, 8], [0, -1]), m(-1, 1))[1] == [[0, 1]]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (("stack", [m(0, -1)], 3), "stack: axis 3 is out of range"),
        (("stack", [m(0), m(0, 1)], 0), "stack: x has the shapes"),
        (("add", m(0)), "add: expected specs for x, y"),
        (("add", m(0), T([3], [-1])), "add: the shapes .* do not broadcast"),
        (("add", m(0), T([8], [0, 1])), "add: input 1: shape .* has 1 dimensions"),
        (("relu", m(0, 0)), "relu: input 0: .* twice"),
        (("relu", m(2)), "relu: input 0: .* no axis '2'"),
        (("matmul", m(0, 1), T([3, 8], [-1, -1])), "matmul: .* contracted"),
        (("reshape", m(0, 1), [3, -1]), "reshape: .* cannot take the shape"),
        (("matmull",), "Did you mean 'matmul'"),
    ],
)
def test_invalid_input_names_the_op_and_the_cause(query, message):
    with pytest.raises(ValueError, match=message):
        ask(*query)


@pytest.mark.parametrize("grid", [[[0, 1], [2]], [0, 0], [], 3, [[0], 1], ["a"]])
def test_a_mesh_is_a_grid_of_distinct_ids(grid):
    with pytest.raises(ValueError, match="mesh"):
        compat.ProcessMesh(grid)


def test_a_spec_keeps_its_own_attr():
    attr = compat.TensorDistAttr()
    attr.dims_mapping = [0]
    spec = compat.DistTensorSpec([4], attr)
    attr.dims_mapping = [1]
    assert spec.get_dims_mapping() == [0]


def test_the_rules_need_no_paddle():
    program = """
import sys
sys.modules["paddle"] = None
from paddle_spmd.compat import *
attr = TensorDistAttr()
attr.dims_mapping, attr.process_mesh = [0], ProcessMesh([0, 1])
print(get_phi_spmd_rule("relu").infer_forward(DistTensorSpec([4], attr))[1][0].dims_mapping)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[0]\n"
