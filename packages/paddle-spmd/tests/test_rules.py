"""The built-in rules, judged by running their ops on shards."""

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

from .queries import DISTINCT, PADDLE_NAMES, ask, queries, query

TWO, GRID = Mesh(a=2), Mesh(a=2, b=2)
SUMMED = Sharding.of([None], {"a": "SUM"})


def test_each_of_paddles_names_has_a_rule():
    assert len(set(PADDLE_NAMES)) == 187
    assert set(PADDLE_NAMES) <= RULES.keys()


@pytest.mark.parametrize("name", RULES)
def test_forward_backward_and_strategies_are_sound(name):
    verify_rule(name, cases=90 if name in DISTINCT else 18)


@pytest.mark.parametrize("name", sorted({*DISTINCT} - {"gather_nd", "scatter_nd_add", "unstack"}))
def test_an_answer_for_unknown_sizes_holds_for_the_real_ones(name):
    """Those left out need one size to know the number of their outputs or of their dimensions."""
    rng = random.Random(name)
    for question in queries(name, 12):
        shapes = [
            [-1 if size > 1 and rng.random() < 0.3 else size for size in np.shape(array)]
            for array in question.arrays
        ]
        call = describe(name, *question.nest(shapes), *question.attributes)
        call.check_outputs(question.output_shapes)
        assert question.fault(ask(call, question)) is None, (str(question), shapes)


class OftenEmpty(Draw):
    def size(self):
        return self.choice([0, 1, 2, 4])


@pytest.mark.parametrize(
    "name",
    [
        *("add", "bmm", "concat", "cumsum", "einsum", "expand", "flatten", "matmul", "pad", "prod"),
        *("relu", "softmax", "split", "squeeze", "stack", "sum", "tile", "transpose", "where"),
    ],
)
def test_empty_tensors_get_sound_answers(name):
    questions = [query(name, OftenEmpty(case), backward=case % 2 == 1) for case in range(20)]
    assert any(array.size == 0 for question in questions for array in question.arrays)
    for question in questions:
        answer = ask(describe(name, *question.shapes, *question.attributes), question)
        assert question.fault(answer) is None, str(question)


@pytest.mark.parametrize("shape", [[0, -1], [4, 0], [0, 2, 2]])
def test_an_empty_tensor_can_be_reshaped(shape):
    answer = describe("reshape", [0, 4], shape).forward(TWO, [(None, None)])
    assert answer.outputs == (Sharding.replicated(len(shape)),)


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        (("relu", []), "[] -> []"),
        (("sum", [], 0), "[] -> []"),
        (("softmax", [], -1), "[] -> []"),
        (("unsqueeze", [], 0), "[] -> [-]"),
        (("flatten", [], 0, -1), "[] -> [-]"),
        (("reshape", [], [1, 1]), "[] + partial sum on a -> [-, -] + partial sum on a"),
    ],
)
def test_a_scalar_has_no_dimension_to_cut(arguments, answer):
    is_partial = "partial" in answer
    scalar = Sharding.of([], {"a": "SUM"} if is_partial or arguments[0] == "relu" else {})
    assert str(describe(*arguments).forward(TWO, [scalar])) == answer


ROWS, COLUMNS = ("a", None), (None, "a")
NEEDS_WHOLE_INPUTS = {
    "a norm": (("p_norm", [2], 2.0, 0), [("a",)]),
    "logsumexp": (("logsumexp", [4]), [("a",)]),
    "an uneven mean": (("mean", [3]), [("a",)]),
    "a Frobenius norm": (("frobenius_norm", [4, 4], [0, 1]), [ROWS]),
    "cumsum": (("cumsum", [4, 2], -2), [ROWS]),
    "cumsum on the last axis": (("cumsum", [4, 2], -1), [COLUMNS]),
    "gather on a negative axis": (("gather", [4, 4], [3], -1), [COLUMNS, None]),
    "concat with one partial": (("concat", [[2], [2]]), [SUMMED, None]),
    "unbind of a partial": (("unbind", [2]), [SUMMED]),
    "cast of a partial": (("cast", [2], "int32"), [SUMMED]),
    "a scalar added to a partial": (("scale", [2], 1.0, 10.0), [SUMMED]),
    "a halo": (("conv2d", [1, 1, 4, 4], [1, 1, 2, 2]), [(None, None, "a", None), None]),
    "a view that would scramble": (("reshape", [12, 8], [16, 6]), [COLUMNS]),
    "argmax": (("argmax", [4], 0), [("a",)]),
    "uneven classes": (("softmax_with_cross_entropy", [4, 5], [4, 1]), [COLUMNS, None]),
    "soft labels": (("softmax_with_cross_entropy", [4, 6], [4, 6], True), [COLUMNS, None]),
}


@pytest.mark.parametrize("case", NEEDS_WHOLE_INPUTS)
def test_a_known_trap_is_avoided_by_making_the_inputs_whole(case):
    arguments, given = NEEDS_WHOLE_INPUTS[case]
    needs, gives = describe(*arguments).forward(TWO, given)
    assert not any(sharding.axes for sharding in needs + gives)


@pytest.mark.parametrize(
    ("arguments", "given", "answer"),
    [
        (("mean", [4]), [("a",)], "[a] -> [] + partial avg on a"),
        (("max", [4]), [("a",)], "[a] -> [] + partial max on a"),
        (("prod", [4]), [("a",)], "[a] -> [] + partial product on a"),
        (("any", [4]), [("a",)], "[a] -> [] + partial any on a"),
        (("transpose", [3, 2], [1, 0]), [ROWS], "[a, -] -> [-, a]"),
        (("softmax", [3, 2]), [ROWS], "[a, -] -> [a, -]"),
        (("slice", [4, 4], [0], [0], [1], [1], [0]), [COLUMNS], "[-, a] -> [a]"),
        (("gather", [4, 4], [4], 0), [COLUMNS, ("a",)], "[-, a], [-] -> [-, a]"),
        (("add", [4], [4]), [("a",), ("b",)], "[a], [a] -> [a]"),
        (("embedding", [4], [6, 2]), [("a",), ROWS], "[a], [-, -] -> [a, -]"),
        (("embedding", [4], [6, 2]), [None, ROWS], "[-], [a, -] -> [-, -] + partial sum on a"),
        (("c_softmax_with_cross_entropy", [6], [1]), [("a",), None], "[a], [-] -> [a], [-]"),
        (("reshape", [8], [4, 2]), [[("a", "b")]], "[a*b] -> [a*b, -]"),
        (("reshape", [8, 2], [16]), [[("a", "b"), None]], "[a*b, -] -> [a*b]"),
    ],
)
def test_a_cut_that_is_sound_is_kept(arguments, given, answer):
    assert str(describe(*arguments).forward(GRID, given)) == answer


@pytest.mark.parametrize(("name", "output"), [("stack", ("a", None)), ("concat", ("a",))])
def test_backward_never_leaves_the_joined_axis_cut(name, output):
    needs, gives = describe(name, [[2], [2]], 0).backward(TWO, [output])
    assert not any(sharding.axes for sharding in needs + gives)


def every_sharding(ndim):
    cuts = [["a" if dim == cut else None for dim in range(ndim)] for cut in range(-1, ndim)]
    return [*map(Sharding.of, cuts), Sharding.of(cuts[0], {"a": "SUM"})]


@pytest.mark.parametrize(
    ("name", "shapes", "attributes"),
    [
        ("matmul", [(4, 6), (6, 2)], []),
        ("add", [(4, 6), (6,)], []),
        ("divide", [(4, 1), (4, 6)], []),
        ("softmax", [(4, 6)], [-1]),
        ("sum", [(4, 6)], [[0], False]),
        ("reshape", [(4, 6)], [[2, 12]]),
    ],
)
def test_the_strategies_are_all_that_a_search_by_simulation_finds(
    name, shapes, attributes, monkeypatch
):
    def example(draw):
        return [*map(draw.floats, shapes), *attributes]

    monkeypatch.setitem(EXAMPLES, name, (EXAMPLES[name][0], example))
    monkeypatch.setattr(Draw, "mesh", lambda _: TWO)
    question = query(name, Draw(0))
    options = [every_sharding(len(shape)) for shape in (*shapes, *question.output_shapes)]
    candidates = [Strategy(tuple(needs), (gives,)) for *needs, gives in product(*options)]
    sound = {candidate for candidate in candidates if question.fault(candidate) is None}
    listed = describe(name, *shapes, *attributes).strategies(TWO)
    assert len(listed) == len(set(listed))
    assert set(listed).intersection(candidates) == sound


@pytest.mark.parametrize("name", ["matmul", "reshape", "concat", "max", "embedding", "multiply"])
def test_an_answer_is_one_of_the_strategies(name):
    for question in queries(name, 12):
        call = describe(name, *question.shapes, *question.attributes)
        assert ask(call, question) in call.strategies(question.mesh)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("softmax", [4, 4], 2), "softmax: axis 2 is out of range for the 2 dimensions of x"),
        (("cumsum", [4], -2), "cumsum: axis -2 is out of range .* of x"),
        (("sum", [4, 4], [0, -2]), "sum: .* name a dimension of x twice"),
        (("sum", [4], "0"), "sum: axis must be one axis or a list, not '0'"),
        (("p_norm", [4], "fro"), "p_norm: porder must be a number"),
        (("relu", [4, -2]), "relu: x needs a shape"),
        (("relu", [4.0]), "relu: x needs a shape"),
        (("add", [4]), "add: expected shapes for x, y"),
        (("add", [4], [3]), r"add: the shapes of x \[4\] and y \[3\] do not broadcast"),
        (("matmul", [4, 3], [4, 3]), "matmul: x .* and y .* differ in the contracted dimension"),
        (("matmul", None, [4]), "matmul: x needs 1 or more dimensions"),
        (("transpose", [4, 3]), "transpose: missing .* 'perm'"),
        (("transpose", [4, 3], [0]), "transpose: perm .* does not order the 2 dimensions of x"),
        (("reshape", [4, 3], [-1, -1]), "reshape: x .* cannot take the shape"),
        (("concat", [[4, 3], [4, 2]], 0), "concat: x has the shapes .* which do not join"),
        (("split", [5], [2, 2]), r"split: cannot split x \[5\]"),
        (("unbind", [-1, 2]), "unbind: x .* needs a known size along axis 0"),
        (("gather_nd", [4], [2, -1]), "gather_nd: the last size of index"),
        (("embedding", [4], [6]), "embedding: weight must have the shape"),
        (("layer_norm", [4, 6], [5], None), "layer_norm: scale must have the shape"),
        (("conv2d", [1, 3, 4, 4], [1, 2, 2, 2]), "conv2d: input .* channels of filter"),
        (("einsum", [[2, 3], [4, 5]], "ij,jk"), r"einsum: x\[1\] .* gives 'j' a second size"),
        (("topk", [3], 4), "topk: k is 4, and x .* has only 3"),
        (("matmull",), "no sharding rule for 'matmull'. Did you mean 'matmul'"),
    ],
)
def test_invalid_arguments_name_the_op_the_operand_and_the_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        describe(*arguments)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([ROWS], "expected 2 input shardings, not 1"),
        ([ROWS, ("c", None)], r"input 1: .* has no axis 'c' \(in y\)"),
        ([("a", "a"), ROWS], r"input 0: .* uses the mesh axis 'a' twice \(in x\)"),
        ([ROWS, ("a",)], r"input 1: shape \[4, 4\] has 2 dimensions"),
        ([ROWS, "a"], "input 1: expected an entry for each dimension"),
        ([ROWS, (0, -1)], "input 1: expected a mesh axis's name"),
    ],
)
def test_an_invalid_sharding_names_the_op_the_operand_and_the_cause(given, message):
    with pytest.raises(ValueError, match=f"matmul: {message}"):
        describe("matmul", [4, 4], [4, 4]).forward(GRID, given)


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
