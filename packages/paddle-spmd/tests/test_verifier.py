"""`verify_rule` accepts a user's correct rules, and rejects broken ones."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pytest

from paddle_spmd import Mesh, compat
from paddle_spmd._rules import RULES
from paddle_spmd.rules import (
    WHOLE,
    Description,
    Policy,
    Reduction,
    VerificationError,
    describe,
    rule,
    verify_rule,
)
from tests.marks import cases

pytestmark = pytest.mark.usefixtures("restore_rules")


def bilinear(x, weight, y, /):
    return Description(["bi", "oij", "bj"], ["bo"], dict.fromkeys("ij", Reduction.SUM))


def bilinear_reference(x, weight, y):
    return np.einsum("bi,oij,bj->bo", x, weight, y)


def bilinear_example(draw):
    b, o, i, j = draw.shape(4, 4)
    return [draw.floats((b, i)), draw.floats((o, i, j)), draw.floats((b, j))]


def test_a_users_rule_is_verified_and_answers_everywhere():
    assert not compat.contains_spmd_rule("bilinear")
    assert rule("bilinear")(bilinear) is bilinear
    verify_rule("bilinear", bilinear_reference, bilinear_example, cases=60)
    call, mesh = describe("bilinear", [8, 4], [2, 4, 6], [8, 6]), Mesh(dp=2, mp=2)
    forward = call.forward(mesh, [("dp", "mp"), None, None])
    assert str(forward) == "[dp, mp], [-, mp, -], [dp, -] -> [dp, -] + partial sum on mp"
    assert str(call.backward(mesh, [(None, "mp")])) == "[-, -], [mp, -, -], [-, -] -> [-, mp]"
    assert compat.contains_spmd_rule("bilinear")


def test_a_policy_decides_which_operand_wins():
    rule("bilinear", Policy(heeds=[2, 0]))(bilinear)
    call = describe("bilinear", [8, 4], [2, 4, 6], [8, 6])
    answer = call.forward(Mesh(a=2, b=2), [("a", None), None, ("b", None)])
    assert answer.outputs[0].spec == ("b", None)


def test_a_rule_takes_a_list_of_tensors_and_a_reference_may_know_its_device():
    @rule("add_positions")
    def add_positions(xs: Sequence[tuple], /):
        return Description(["i"] * len(xs), ["i"])

    def example(draw):
        size, count = draw.size(), draw.integer(1, 3)
        return [[draw.floats([size]) for _ in range(count)]]

    verify_rule("add_positions", lambda xs, *, local: sum(xs) + local.span(0, 0), example, cases=30)
    with pytest.raises(VerificationError):
        verify_rule("add_positions", lambda xs: sum(xs) + range(len(xs[0])), example)


def break_rule(name, **changes):
    """Overrides some fields in the descriptions that a registered rule returns."""
    original = RULES[name]

    def broken(*arguments):
        return replace(original.function(*arguments), **changes)

    RULES[name] = replace(original, function=broken)


@pytest.mark.slow
@cases(
    ("name", "changes"),
    {
        "softmax_shards_its_axis": ("softmax", {"whole": ()}),
        "cumsum_shards_its_axis": ("cumsum", {"whole": ()}),
        "argmax_shards_its_axis": ("argmax", {"whole": ()}),
        "layer_norm_shards_its_axis": ("layer_norm", {"whole": ()}),
        "matmul_not_partial": ("matmul", {"reduced": {}}),
        "matmul_partial_max": ("matmul", {"reduced": {"k": Reduction.MAX}}),
        "matmul_jointly_linear": ("matmul", {"linear": [[0, 1]]}),
        "embedding_not_partial": ("embedding", {"reduced": {}}),
        "max_partial_sum": (
            "max",
            {"reduced": {0: Reduction.SUM, 1: Reduction.SUM, 2: Reduction.SUM}},
        ),
        "relu_linear": ("relu", {"linear": [[0]]}),
        "scale_linear": ("scale", {"linear": [[0]]}),
        "add_linear_in_one": ("add", {"linear": [[0]]}),
        "divide_linear_in_divisor": ("divide", {"linear": [[1]]}),
        "sum_copies": ("sum", {"copies": True}),
        "linear_repeats_its_bias": ("linear_v2", {"added": ()}),
        "cross_entropy_uneven": ("c_softmax_with_cross_entropy", {"even": {}}),
        "relu_output_replicated": ("relu", {"outputs": [[WHOLE]]}),
    },
)
def test_a_broken_rule_is_rejected(name, changes):
    break_rule(name, **changes)
    with pytest.raises(VerificationError, match=rf"^{name}\("):
        verify_rule(name)


@pytest.mark.parametrize("seed", range(3))
def test_a_failure_is_shrunk_to_two_elements_on_two_devices(seed):
    break_rule("softmax", whole=())
    with pytest.raises(VerificationError) as first:
        verify_rule("softmax", seed=seed)
    assert re.match(r"softmax\(\[2\].* on Mesh\(a=2\): the rule allows \[a\]", str(first.value))
    with pytest.raises(VerificationError, match=re.escape(str(first.value))):
        verify_rule("softmax", seed=seed)


def test_a_rule_must_mark_its_tensors():
    with pytest.raises(ValueError, match="must take its tensors before a `/`"):
        rule("mine")(lambda x: None)


def test_a_rule_must_return_a_description():
    rule("mine")(lambda x, /: None)
    with pytest.raises(ValueError, match="mine: the rule gave None, not a Description"):
        describe("mine", [2])


def test_a_description_must_fit_the_shapes():
    rule("mine")(lambda x, /: Description(["ij"], ["ij"]))
    with pytest.raises(ValueError, match=r"mine: .* do not fit the shapes \[\[2\]\]"):
        describe("mine", [2])


def test_a_users_rule_needs_a_reference_and_an_example():
    rule("bilinear")(bilinear)
    with pytest.raises(ValueError, match="give both `reference` and `example`"):
        verify_rule("bilinear")


def test_at_least_one_case_is_needed():
    with pytest.raises(ValueError, match="cases must be 1 or more"):
        verify_rule("relu", cases=0)
