"""The built-in rules are sound, which these tests check by running each op on shards."""

import random
import subprocess
import sys
from itertools import product

import numpy as np
import pytest

from paddle_spmd import Mesh, Sharding
from paddle_spmd._rule_testing.examples import EXAMPLES
from paddle_spmd._rules import RULES
from paddle_spmd.rules import Draw, Policy, Strategy, describe, verify_rule
from tests.marks import cases
from tests.queries import DISTINCT_RULES, PADDLE_NAMES, ask, draw_queries, draw_query

MESH_1D, MESH_2D = Mesh(a=2), Mesh(a=2, b=2)
SUMMED = Sharding.of([None], {"a": "SUM"})


def test_each_of_paddles_names_has_a_rule():
    assert len(set(PADDLE_NAMES)) == 187
    assert set(PADDLE_NAMES) <= RULES.keys()


QUICK_RULES = {"add", "concat", "conv2d", "embedding", "layer_norm", "matmul", "reshape", "sum"}
"""The rules that the quick subset of the tests verifies."""


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK_RULES else pytest.param(name, marks=pytest.mark.slow) for name in RULES],
)
def test_forward_backward_and_strategies_are_sound(name):
    verify_rule(name, cases=90 if name in DISTINCT_RULES else 18)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted({*DISTINCT_RULES} - {"gather_nd", "scatter_nd_add", "unstack"})
)
def test_an_answer_for_unknown_sizes_holds_for_the_real_ones(name):
    """The ops that are left out need a size to know their number of outputs or dimensions."""
    rng = random.Random(name)
    for query in draw_queries(name, 12):
        shapes = [
            [-1 if size > 1 and rng.random() < 0.3 else size for size in np.shape(array)]
            for array in query.arrays
        ]
        call = describe(name, *query.nest(shapes), *query.attributes)
        call.check_outputs(query.output_shapes)
        assert query.fault(ask(call, query)) is None, (str(query), shapes)


class OftenEmpty(Draw):
    def size(self):
        return self.choice([0, 1, 2, 4])


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "bmm",
        "concat",
        "cumsum",
        "einsum",
        "expand",
        "flatten",
        "matmul",
        "pad",
        "prod",
        "relu",
        "softmax",
        "split",
        "squeeze",
        "stack",
        "sum",
        "tile",
        "transpose",
        "where",
    ],
)
def test_empty_tensors_get_sound_answers(name):
    queries = [draw_query(name, OftenEmpty(case), backward=case % 2 == 1) for case in range(20)]
    assert any(array.size == 0 for query in queries for array in query.arrays)
    for query in queries:
        answer = ask(describe(name, *query.shapes, *query.attributes), query)
        assert query.fault(answer) is None, str(query)


@pytest.mark.parametrize("shape", [[0, -1], [4, 0], [0, 2, 2]], ids=str)
def test_an_empty_tensor_can_be_reshaped(shape):
    answer = describe("reshape", [0, 4], shape).forward(MESH_1D, [(None, None)])
    assert answer.outputs == (Sharding.replicated(len(shape)),)


SCALAR, PARTIAL_SCALAR = Sharding.of([]), Sharding.of([], {"a": "SUM"})


@cases(
    ("arguments", "given", "answer"),
    {
        "relu": (("relu", []), PARTIAL_SCALAR, "[] -> []"),
        "sum": (("sum", [], 0), SCALAR, "[] -> []"),
        "softmax": (("softmax", [], -1), SCALAR, "[] -> []"),
        "unsqueeze": (("unsqueeze", [], 0), SCALAR, "[] -> [-]"),
        "flatten": (("flatten", [], 0, -1), SCALAR, "[] -> [-]"),
        "reshape": (
            ("reshape", [], [1, 1]),
            PARTIAL_SCALAR,
            "[] + partial sum on a -> [-, -] + partial sum on a",
        ),
    },
)
def test_a_scalar_has_no_dimension_to_shard(arguments, given, answer):
    assert str(describe(*arguments).forward(MESH_1D, [given])) == answer


ROWS, COLUMNS = ("a", None), (None, "a")
NEEDS_REPLICATED_INPUTS = {
    "norm": (("p_norm", [2], 2.0, 0), [("a",)]),
    "logsumexp": (("logsumexp", [4]), [("a",)]),
    "uneven_mean": (("mean", [3]), [("a",)]),
    "frobenius_norm": (("frobenius_norm", [4, 4], [0, 1]), [ROWS]),
    "cumsum": (("cumsum", [4, 2], -2), [ROWS]),
    "cumsum_on_the_last_axis": (("cumsum", [4, 2], -1), [COLUMNS]),
    "gather_on_a_negative_axis": (("gather", [4, 4], [3], -1), [COLUMNS, None]),
    "concat_with_one_partial": (("concat", [[2], [2]]), [SUMMED, None]),
    "unbind_of_a_partial": (("unbind", [2]), [SUMMED]),
    "cast_of_a_partial": (("cast", [2], "int32"), [SUMMED]),
    "scalar_added_to_a_partial": (("scale", [2], 1.0, 10.0), [SUMMED]),
    "halo": (("conv2d", [1, 1, 4, 4], [1, 1, 2, 2]), [(None, None, "a", None), None]),
    "view_that_would_scramble": (("reshape", [12, 8], [16, 6]), [COLUMNS]),
    "argmax": (("argmax", [4], 0), [("a",)]),
    "uneven_classes": (("softmax_with_cross_entropy", [4, 5], [4, 1]), [COLUMNS, None]),
    "soft_labels": (("softmax_with_cross_entropy", [4, 6], [4, 6], True), [COLUMNS, None]),
}


@cases(("arguments", "given"), NEEDS_REPLICATED_INPUTS)
def test_a_known_trap_is_avoided_by_replicating_the_inputs(arguments, given):
    answer = describe(*arguments).forward(MESH_1D, given)
    assert not any(sharding.axes for sharding in answer.inputs + answer.outputs)


@cases(
    ("arguments", "given", "answer"),
    {
        "mean": (("mean", [4]), [("a",)], "[a] -> [] + partial avg on a"),
        "max": (("max", [4]), [("a",)], "[a] -> [] + partial max on a"),
        "prod": (("prod", [4]), [("a",)], "[a] -> [] + partial product on a"),
        "any": (("any", [4]), [("a",)], "[a] -> [] + partial any on a"),
        "uneven_transpose": (("transpose", [3, 2], [1, 0]), [ROWS], "[a, -] -> [-, a]"),
        "uneven_softmax": (("softmax", [3, 2]), [ROWS], "[a, -] -> [a, -]"),
        "slice": (("slice", [4, 4], [0], [0], [1], [1], [0]), [COLUMNS], "[-, a] -> [a]"),
        "gather": (("gather", [4, 4], [4], 0), [COLUMNS, ("a",)], "[-, a], [-] -> [-, a]"),
        "conflicting_add": (("add", [4], [4]), [("a",), ("b",)], "[a], [a] -> [a]"),
        "embedding_by_id": (("embedding", [4], [6, 2]), [("a",), ROWS], "[a], [-, -] -> [a, -]"),
        "embedding_by_vocabulary": (
            ("embedding", [4], [6, 2]),
            [None, ROWS],
            "[-], [a, -] -> [-, -] + partial sum on a",
        ),
        "cross_entropy": (
            ("c_softmax_with_cross_entropy", [6], [1]),
            [("a",), None],
            "[a], [-] -> [a], [-]",
        ),
        "splitting_reshape": (("reshape", [8], [4, 2]), [[("a", "b")]], "[a*b] -> [a*b, -]"),
        "merging_reshape": (("reshape", [8, 2], [16]), [[("a", "b"), None]], "[a*b, -] -> [a*b]"),
    },
)
def test_a_sound_sharding_is_kept(arguments, given, answer):
    assert str(describe(*arguments).forward(MESH_2D, given)) == answer


@pytest.mark.parametrize(("name", "output"), [("stack", ("a", None)), ("concat", ("a",))])
def test_backward_never_leaves_the_joined_axis_sharded(name, output):
    answer = describe(name, [[2], [2]], 0).backward(MESH_1D, [output])
    assert not any(sharding.axes for sharding in answer.inputs + answer.outputs)


def every_sharding(ndim):
    """Returns the replicated, sharded and partial-sum placements on a mesh with one axis."""
    replicated = [None] * ndim
    specs = [["a" if dim == sharded else None for dim in range(ndim)] for sharded in range(ndim)]
    return [*map(Sharding.of, [replicated, *specs]), Sharding.of(replicated, {"a": "SUM"})]


@cases(
    ("name", "shapes", "attributes"),
    {
        "matmul": ("matmul", [(4, 6), (6, 2)], []),
        "add": ("add", [(4, 6), (6,)], []),
        "divide": ("divide", [(4, 1), (4, 6)], []),
        "softmax": ("softmax", [(4, 6)], [-1]),
        "sum": ("sum", [(4, 6)], [[0], False]),
        "reshape": ("reshape", [(4, 6)], [[2, 12]]),
    },
)
def test_the_strategies_are_all_that_a_search_by_simulation_finds(
    name, shapes, attributes, monkeypatch
):
    def example(draw):
        return [*map(draw.floats, shapes), *attributes]

    monkeypatch.setitem(EXAMPLES, name, (EXAMPLES[name][0], example))
    monkeypatch.setattr(Draw, "mesh", lambda _: MESH_1D)
    query = draw_query(name, Draw(0))
    options = [every_sharding(len(shape)) for shape in (*shapes, *query.output_shapes)]
    candidates = [Strategy(tuple(inputs), (output,)) for *inputs, output in product(*options)]
    sound = {candidate for candidate in candidates if query.fault(candidate) is None}
    listed = describe(name, *shapes, *attributes).strategies(MESH_1D)
    assert len(listed) == len(set(listed))
    assert set(listed).intersection(candidates) == sound


@pytest.mark.parametrize("name", ["matmul", "reshape", "concat", "max", "embedding", "multiply"])
def test_an_answer_is_one_of_the_strategies(name):
    for query in draw_queries(name, 12):
        call = describe(name, *query.shapes, *query.attributes)
        assert ask(call, query) in call.strategies(query.mesh)


@cases(
    ("arguments", "message"),
    {
        "softmax_axis": (
            ("softmax", [4, 4], 2),
            "softmax: axis 2 is out of range for the 2 dimensions of x",
        ),
        "cumsum_axis": (("cumsum", [4], -2), "cumsum: axis -2 is out of range .* of x"),
        "sum_repeated_axis": (("sum", [4, 4], [0, -2]), "sum: .* name a dimension of x twice"),
        "sum_axis_type": (("sum", [4], "0"), "sum: axis must be one axis or a list, not '0'"),
        "p_norm_order": (("p_norm", [4], "fro"), "p_norm: porder must be a number"),
        "negative_size": (("relu", [4, -2]), "relu: x needs a shape"),
        "float_size": (("relu", [4.0]), "relu: x needs a shape"),
        "add_missing_operand": (("add", [4]), "add: expected shapes for x, y"),
        "add_no_broadcast": (
            ("add", [4], [3]),
            r"add: the shapes of x \[4\] and y \[3\] do not broadcast",
        ),
        "matmul_contraction": (
            ("matmul", [4, 3], [4, 3]),
            "matmul: x .* and y .* differ in the contracted dimension",
        ),
        "matmul_absent_operand": (("matmul", None, [4]), "matmul: x needs 1 or more dimensions"),
        "transpose_no_perm": (("transpose", [4, 3]), "transpose: missing .* 'perm'"),
        "transpose_short_perm": (
            ("transpose", [4, 3], [0]),
            "transpose: perm .* does not order the 2 dimensions of x",
        ),
        "reshape": (("reshape", [4, 3], [-1, -1]), "reshape: x .* cannot take the shape"),
        "concat": (
            ("concat", [[4, 3], [4, 2]], 0),
            "concat: x has the shapes .* which do not join",
        ),
        "split": (("split", [5], [2, 2]), r"split: cannot split x \[5\]"),
        "unbind": (("unbind", [-1, 2]), "unbind: x .* needs a known size along axis 0"),
        "gather_nd": (("gather_nd", [4], [2, -1]), "gather_nd: the last size of index"),
        "embedding": (("embedding", [4], [6]), "embedding: weight must have the shape"),
        "layer_norm": (("layer_norm", [4, 6], [5], None), "layer_norm: scale must have the shape"),
        "conv2d": (("conv2d", [1, 3, 4, 4], [1, 2, 2, 2]), "conv2d: input .* channels of filter"),
        "einsum": (
            ("einsum", [[2, 3], [4, 5]], "ij,jk"),
            r"einsum: x\[1\] .* gives 'j' a second size",
        ),
        "topk": (("topk", [3], 4), "topk: k is 4, and x .* has only 3"),
        "misspelt_op": (("matmull",), "no sharding rule for 'matmull'. Did you mean 'matmul'"),
    },
)
def test_invalid_arguments_name_the_op_the_operand_and_the_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        describe(*arguments)


@cases(
    ("given", "message"),
    {
        "too_few": ([ROWS], "expected 2 input shardings, not 1"),
        "unknown_axis": ([ROWS, ("c", None)], r"input 1: .* has no axis 'c' \(in y\)"),
        "axis_used_twice": (
            [("a", "a"), ROWS],
            r"input 0: .* uses the mesh axis 'a' twice \(in x\)",
        ),
        "short_spec": ([ROWS, ("a",)], r"input 1: shape \[4, 4\] has 2 dimensions"),
        "string": ([ROWS, "a"], "input 1: expected an entry for each dimension"),
        "dims_mapping": ([ROWS, (0, -1)], "input 1: expected a mesh axis's name"),
    },
)
def test_an_invalid_sharding_names_the_op_the_operand_and_the_cause(given, message):
    with pytest.raises(ValueError, match=f"matmul: {message}"):
        describe("matmul", [4, 4], [4, 4]).forward(MESH_2D, given)


def test_the_core_types_are_values():
    def values():
        answer = describe("sum", np.array([4]), np.int64(0)).forward(Mesh(a=2), [["a"]])
        return Mesh(a=2), Sharding.of([["a", "b"]], {"c": "max"}), Policy(heeds=[0]), answer

    assert len({*values(), *values()}) == 4
    assert Mesh(a=2, b=3) != Mesh(b=3, a=2)
    with pytest.raises(AttributeError):
        SUMMED.dims = ()


def test_shards_have_the_ceiling_size():
    mesh = Mesh(a=4)
    boxes = [Sharding.of(["a"]).box((5,), mesh, device) for device in mesh.positions()]
    assert [list(rows) for (rows,) in boxes] == [[0, 1], [2, 3], [4], []]


def test_the_engine_needs_no_paddle():
    program = """
import sys
sys.modules["paddle"] = None
from paddle_spmd import Mesh, compat, rules
rules.verify_rule("matmul", cases=3)
attr = compat.TensorDistAttr()
attr.dims_mapping, attr.process_mesh = [0], compat.ProcessMesh([0, 1])
_, (out,) = compat.get_phi_spmd_rule("relu").infer_forward(compat.DistTensorSpec([4], attr))
print(out.dims_mapping, rules.reshard((4,), Mesh(a=2), ["a"], [None])[0].kind)
from paddle_spmd._cli import app
app(["rule", "relu", "4:dp"])
"""
    printed = subprocess.check_output(
        [sys.executable, "-X", "utf8", "-c", program], encoding="utf8"
    )
    assert printed.startswith("[0] all_gather\nrelu on Mesh(")
