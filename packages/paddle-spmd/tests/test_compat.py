"""`compat` has the interface of Paddle's C++ rules, and agrees with their answers."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pytest
from paddle import distributed
from paddle.base import core
from paddle.distributed.auto_parallel.static import dist_attribute

from paddle_spmd import Sharding, compat
from paddle_spmd._private import REPORTED_OUTPUTS
from tests.marks import cases
from tests.queries import DISTINCT_RULES, PADDLE_NAMES, draw_queries

GRID = [[0, 1, 2, 3], [4, 5, 6, 7]]
REDUCE_TYPES = ["SUM", "MAX", "MIN", "PRODUCT", "AVG", "ANY", "ALL"]
"""The kinds of reduction, in the order in which Paddle numbers them."""


class Library(NamedTuple):
    """An implementation of the interface."""

    spec_module: ModuleType
    mesh: Any
    get_rule: Callable


OURS = Library(compat, compat.ProcessMesh(mesh=GRID), compat.get_phi_spmd_rule)
PADDLES = Library(dist_attribute, distributed.ProcessMesh(GRID), core.get_phi_spmd_rule)


class Tensor(NamedTuple):
    """A tensor argument, which `ask` converts to a library's `DistTensorSpec`."""

    shape: list
    dims_mapping: list
    partial: tuple = ()


def sharded(*dims_mapping, partial=()):
    """Returns a tensor whose sizes are all 8."""
    return Tensor([8] * len(dims_mapping), list(dims_mapping), partial)


def ask(name, *arguments, backward=False, library=OURS):
    """Queries a rule, and returns its answer with each attr converted to plain values."""

    def convert(argument):
        if isinstance(argument, list):
            return [convert(item) for item in argument]
        if not isinstance(argument, Tensor):
            return argument
        attr = library.spec_module.TensorDistAttr()
        attr.dims_mapping, attr.process_mesh = argument.dims_mapping, library.mesh
        if argument.partial:
            attr._set_partial_dims(list(argument.partial))
        return library.spec_module.DistTensorSpec(argument.shape, attr)

    def read(answer):
        if isinstance(answer, list | tuple):
            return type(answer)(map(read, answer))
        if answer._is_partial():
            return answer.dims_mapping, answer._partial_dims()
        return answer.dims_mapping

    rule = library.get_rule(name)
    infer = rule.infer_backward if backward else rule.infer_forward
    return read(infer(*map(convert, arguments)))


def test_stack():
    inputs = [Tensor([2, 4], [0, -1])] * 2
    answer = [[[0, -1], [0, -1]]], [[0, -1, -1]]
    assert ask("stack", inputs, -1) == answer
    assert ask("stack", inputs, Tensor([2, 4, 2], [0, -1, -1]), -1, backward=True) == answer


FORWARD = {
    "stack_different_axes": ("stack", [sharded(0, -1), sharded(-1, 1)], 0),
    "stack_partial": ("stack", [sharded(0, -1, partial=[1])] * 2, 1),
    "concat": ("concat", [sharded(0, -1), sharded(-1, -1)], 1),
    "split": ("split", sharded(0, 1), [4, 4], 1),
    "split_with_num": ("split_with_num", sharded(0, 1), 2, 0),
    "add_conflict": ("add", sharded(0, -1), sharded(-1, 0)),
    "add_broadcast": ("add", sharded(0, 1), Tensor([1, 8], [0, -1])),
    "add_partial": ("add", sharded(0, -1, partial=[1]), sharded(0, -1, partial=[1])),
    "relu": ("relu", sharded(0, 1)),
    "scale_partial": ("scale", sharded(0, -1, partial=[1]), 2.0, 1.0, True),
    "dropout": ("dropout", sharded(0, 1), Tensor([], []), 0.5, False, "upscale_in_train", 0, False),
    "where": ("where", sharded(0, -1), sharded(0, -1), sharded(-1, -1)),
    "matmul_contraction": ("matmul", sharded(0, 1), sharded(1, -1), False, False),
    "matmul_columns": ("matmul", sharded(-1, 0), sharded(1, 0), False, False),
    "matmul_conflict": ("matmul", sharded(-1, 0), sharded(-1, 0), False, False),
    "matmul_transposed": ("matmul", sharded(0, 1, -1), sharded(-1, -1), True, True),
    "transpose_partial": ("transpose", sharded(0, -1, partial=[1]), [1, 0]),
    "reshape_even": ("reshape", sharded(0, 1), [0, 4, 2]),
    "reshape_uneven": ("reshape", sharded(0, 1), [0, 2, 4]),
    "reshape_merge": ("reshape", sharded(0, -1), [-1]),
    "flatten": ("flatten", sharded(0, 1, -1), 1, 2),
    "squeeze": ("squeeze", Tensor([1, 8], [-1, 0]), [0]),
    "unsqueeze": ("unsqueeze", sharded(0, 1), [1]),
    "sum": ("sum", sharded(0, 1), [1], False),
    "softmax": ("softmax", sharded(0, 1), -1),
    "layer_norm": ("layer_norm", sharded(0, 1, -1), sharded(1), sharded(-1), 1e-5, 2),
    "embedding": ("embedding", sharded(0, -1), sharded(-1, 1), -1, False),
    "triu": ("triu", sharded(0, 1, -1), 0),
}
BACKWARD = {
    "matmul": ("matmul", sharded(-1, 1), sharded(1, -1), sharded(0, -1), False, False),
    "add": ("add", sharded(-1, -1), sharded(-1), sharded(0, 1)),
    "reshape": ("reshape", sharded(-1, -1), Tensor([8, 4, 2], [0, 1, -1]), [0, 4, 2]),
    "split_with_num": ("split_with_num", sharded(-1, -1), [Tensor([8, 4], [0, -1])] * 2, 2, 1),
    "softmax": ("softmax", sharded(-1, -1), sharded(0, 1), -1),
}


@cases("query", FORWARD)
def test_forward_agrees_with_paddle(query):
    assert ask(*query) == ask(*query, library=PADDLES)


@cases("query", BACKWARD)
def test_backward_agrees_with_paddle(query):
    assert ask(*query, backward=True) == ask(*query, backward=True, library=PADDLES)


OUR_RULES_WITH_PADDLES_SPECS = PADDLES._replace(get_rule=compat.get_phi_spmd_rule)


@cases("query", FORWARD)
def test_forward_takes_paddles_own_specs(query):
    assert ask(*query, library=OUR_RULES_WITH_PADDLES_SPECS) == ask(*query)


@cases("query", BACKWARD)
def test_backward_takes_paddles_own_specs(query):
    expected = ask(*query, backward=True)
    assert ask(*query, backward=True, library=OUR_RULES_WITH_PADDLES_SPECS) == expected


def test_an_answer_from_paddle_can_be_passed_on_with_its_kind_of_partial():
    attr = core.TensorDistAttr()
    attr.multi_dims_mapping, attr.process_mesh = [[0], [1]], PADDLES.mesh
    spec = core.DistTensorSpec([8, 8], attr)
    _, (mean,) = core.get_phi_spmd_rule("reduce_base").infer_forward(
        spec, [1], False, REDUCE_TYPES.index("AVG")
    )
    rule = compat.get_phi_spmd_rule("transpose")
    _, (result,) = rule.infer_forward(core.DistTensorSpec([8], mean), [0])
    assert (result.dims_mapping, result.partial_status) == ([0], {1: "AVG"})
    assert result.process_mesh == OURS.mesh


def attr_of(sharding, mesh):
    axis_index = list(mesh).index
    grid = np.arange(mesh.devices(mesh)).reshape(*mesh.values())
    dims = [list(map(axis_index, axes)) for axes in sharding.dims]
    partial = {axis_index(axis): kind.value for axis, kind in sharding.partial}
    return compat.TensorDistAttr(dims, compat.ProcessMesh(grid), partial)


def specs_of(arrays, shardings, mesh):
    return [
        compat.DistTensorSpec(np.shape(array), attr_of(sharding, mesh))
        for array, sharding in zip(arrays, shardings, strict=True)
    ]


def ask_through_compat(name, query):
    """Returns the attrs of the inputs, as a flat list, and those of the outputs."""
    rule = compat.get_phi_spmd_rule(name)
    tensors = query.nest(specs_of(query.arrays, query.inputs, query.mesh))
    if query.outputs is None:
        inputs, outputs = rule.infer_forward(*tensors, *query.attributes)
    else:
        wanted = specs_of(query.expected, query.outputs, query.mesh)
        tensors = [tensors[0], wanted] if query.rule.takes_outputs else tensors + wanted
        inputs, outputs = rule.infer_backward(*tensors, *query.attributes)
    flat_inputs = []
    for item in inputs:
        flat_inputs.extend(item if isinstance(item, list) else [item])
    return flat_inputs, outputs


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTINCT_RULES)
def test_the_answers_are_those_that_the_verifier_checks(name):
    for query in draw_queries(name, 16):
        if name == "c_embedding" and query.outputs is not None:
            continue  # Paddle registers the rule of the gradient as this op's backward rule.
        expected = query.answer()
        # For some ops, Paddle reports fewer outputs than the op has, or one more that is absent.
        count = REPORTED_OUTPUTS.get(name, len(expected.outputs))
        reported = [*expected.outputs, Sharding(())][:count]
        inputs, outputs = ask_through_compat(name, query)
        assert inputs == [attr_of(sharding, query.mesh) for sharding in expected.inputs]
        assert outputs == [attr_of(sharding, query.mesh) for sharding in reported]


def test_contains_spmd_rule():
    assert all(map(compat.contains_spmd_rule, PADDLE_NAMES))
    assert not compat.contains_spmd_rule("matmull")


@pytest.mark.parametrize(("reduce_type", "kind"), list(enumerate(REDUCE_TYPES)))
def test_partial_status_tells_the_kind(reduce_type, kind):
    spec = compat.DistTensorSpec([8, 8], compat.TensorDistAttr([[0], [1]], OURS.mesh))
    _, (attr,) = compat.get_phi_spmd_rule("reduce_base").infer_forward(
        spec, [1], False, reduce_type
    )
    assert (attr.partial_status, attr._partial_dims()) == ({1: kind}, {1})
    attr._clean_partial_status()
    assert not attr._is_partial()


def test_a_repeated_query_sees_changes_to_specs_but_not_to_earlier_answers():
    rule = compat.get_phi_spmd_rule("relu")
    spec = compat.DistTensorSpec([8], compat.TensorDistAttr([[0, 1]], OURS.mesh))
    rule.infer_forward(spec)[1][0].multi_dims_mapping[0].clear()
    assert rule.infer_forward(spec)[1][0].multi_dims_mapping == [[0, 1]]
    spec.set_dims_mapping([1])
    assert rule.infer_forward(spec)[1][0].dims_mapping == [1]
    spec.shape[0] = 6
    assert rule.infer_forward(spec)[1][0].dims_mapping == [-1]


def test_backward_through_a_reshape_that_keeps_only_an_outer_factor():
    answer = ask(
        "reshape", Tensor([12, 8], [-1, -1]), Tensor([16, 6], [0, -1]), [16, 6], backward=True
    )
    assert answer == ([[0, -1]], [[0, -1]])


def test_sizes_that_are_not_known():
    query = "reshape", Tensor([-1, 8], [0, 1]), [0, 4, 2]
    assert ask(*query) == ask(*query, library=PADDLES) == ([[0, 1]], [[0, 1, -1]])
    assert ask("add", Tensor([-1, 8], [0, -1]), sharded(-1, 1))[1] == [[0, 1]]


@cases(
    ("query", "message"),
    {
        "axis_out_of_range": (("stack", [sharded(0, -1)], 3), "stack: axis 3 is out of range"),
        "unequal_shapes": (("stack", [sharded(0), sharded(0, 1)], 0), "stack: x has the shapes"),
        "missing_spec": (("add", sharded(0)), "add: expected specs for x, y"),
        "no_broadcast": (
            ("add", sharded(0), Tensor([3], [-1])),
            "add: the shapes .* do not broadcast",
        ),
        "long_mapping": (
            ("add", sharded(0), Tensor([8], [0, 1])),
            "add: input 1: shape .* has 1 dimensions",
        ),
        "axis_used_twice": (("relu", sharded(0, 0)), "relu: input 0: .* twice"),
        "unknown_axis": (("relu", sharded(2)), "relu: input 0: .* no axis '2'"),
        "unequal_contraction": (
            ("matmul", sharded(0, 1), Tensor([3, 8], [-1, -1])),
            "matmul: .* contracted",
        ),
        "impossible_reshape": (
            ("reshape", sharded(0, 1), [3, -1]),
            "reshape: .* cannot take the shape",
        ),
        "misspelt_op": (("matmull",), "Did you mean 'matmul'"),
    },
)
def test_invalid_input_names_the_op_and_the_cause(query, message):
    with pytest.raises(ValueError, match=message):
        ask(*query)


@pytest.mark.parametrize("grid", [[[0, 1], [2]], [0, 0], [], 3, [[0], 1], ["a"]], ids=str)
def test_a_mesh_is_a_grid_of_distinct_ids(grid):
    with pytest.raises(ValueError, match="mesh"):
        compat.ProcessMesh(grid)


def test_a_spec_keeps_its_own_attr():
    attr = compat.TensorDistAttr()
    attr.dims_mapping = [0]
    spec = compat.DistTensorSpec([4], attr)
    attr.dims_mapping = [1]
    assert spec.get_dims_mapping() == [0]


def test_specs_on_two_meshes_are_refused():
    x, y = (
        compat.DistTensorSpec([4], compat.TensorDistAttr([[0]], compat.ProcessMesh(ids)))
        for ids in ([0, 1], [2, 3])
    )
    with pytest.raises(ValueError, match="add: the specs need one process_mesh"):
        compat.get_phi_spmd_rule("add").infer_forward(x, y)


@cases(
    "query",
    {
        "one_spec_in_a_list": ("pad", [sharded(0, -1)], [0, 0, 1, 1], 0),
        "scalar_index_with_a_mapping": ("gather", sharded(-1, 0), Tensor([], [0]), 1),
        "sections_of_another_size": ("split", sharded(0, -1), [3, 3], 1),
    },
)
def test_a_careless_call_gets_paddles_answer(query):
    assert ask(*query) == ask(*query, library=PADDLES)


def test_spare_attributes_and_stale_output_sizes_are_ignored():
    assert ask("softmax", sharded(0, 1), 1, "spare") == ask("softmax", sharded(0, 1), 1)
    query = "reshape", Tensor([12, 8], [-1, -1]), Tensor([4, 3, 8], [0, -1, 1]), [96]
    assert ask(*query, backward=True) == ([[0, 1]], [[0, -1, 1]])


def test_an_absent_tensor_may_have_the_shape_0():
    x = compat.DistTensorSpec([8, 8], compat.TensorDistAttr([[0], []], OURS.mesh))
    absent = compat.DistTensorSpec([0], compat.TensorDistAttr())
    inputs, outputs = OURS.get_rule("layer_norm").infer_forward(x, absent, absent, 1e-5, 1)
    assert (inputs[2].dims_mapping, outputs[0].dims_mapping) == ([-1], [0, -1])


def test_dims_mapping_gives_the_largest_of_several_mesh_dimensions():
    with pytest.warns(UserWarning, match="read multi_dims_mapping"):
        assert compat.TensorDistAttr([[0, 1], []], OURS.mesh).dims_mapping == [1, -1]


def test_the_backward_rule_of_c_embedding_is_that_of_its_gradient():
    query = "c_embedding", sharded(1, -1), sharded(0, -1), sharded(0, -1, -1), 0, -1
    assert ask(*query, backward=True) == ask(*query, backward=True, library=PADDLES)
