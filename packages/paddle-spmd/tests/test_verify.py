"""`verify` passes correct plans, and names the op that makes a plan wrong."""

import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import paddle_spmd as ps
from paddle_spmd import _verify
from paddle_spmd.rules import Description, rule
from tests import zoo
from tests.marks import cases
from tests.models import LLAMA_7B, MEGATRON, Calls, Llama

MESH = ps.Mesh(dp=2, mp=2)


def plan_for(function, spec):
    graph = ps.trace(Calls(function), [InputSpec([3, 4], name="x")])
    return ps.propagate(graph, MESH, {"x": spec})


@pytest.mark.slow
def test_megatrons_training_step_is_right():
    plan = ps.propagate(zoo.graph_of("llama", training=True), MESH, {"x": ("dp", None)} | MEGATRON)
    result = ps.verify(plan)
    assert result.ops > 100
    assert result.error < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in zoo.MODELS if name != "llama"])
def test_plans_with_no_hazard_are_right(name):
    """The `grouped` model has every op of `llama`, whose Megatron plan is verified above."""
    plan = next(zoo.safe_random_plans(name, MESH, range(20), cluster="h100"))
    assert ps.verify(plan).ops


@cases(
    ("function", "spec", "op"),
    {
        "norm": (lambda _, x: paddle.linalg.norm(x, 2, axis=1), (None, "mp"), "p_norm"),
        "uneven_mean": (lambda _, x: x.mean(0), ("mp", None), "mean"),
        "cast_of_a_partial": (lambda _, x: x.sum(1).cast("int32"), (None, "mp"), "cast"),
        "uneven_softmax": (lambda _, x: nn.functional.softmax(x), ("mp", None), "softmax"),
    },
)
def test_the_simulation_alone_finds_paddles_faults(function, spec, op, monkeypatch):
    with pytest.raises(ps.VerificationError, match=f"^{op} in .* gives a wrong result"):
        ps.verify(plan_for(function, spec))
    monkeypatch.setattr(_verify, "check", lambda plan: [])
    with pytest.raises(ps.VerificationError, match=f"^{op} in layer"):
        ps.verify(plan_for(function, spec))


def test_a_known_fault_is_raised_though_the_simulation_misses_it():
    with pytest.raises(ps.VerificationError, match=r"^cumsum in the top layer gives a wrong"):
        ps.verify(plan_for(lambda _, x: x.cumsum(-2), (None, None)))


def test_an_op_that_cannot_run_alone_is_named():
    graph = ps.trace(nn.LSTM(4, 4), [InputSpec([2, 3, 4])], training=True)
    with pytest.raises(ValueError, match=r"^rnn_grad in layer '' cannot be run alone"):
        ps.verify(ps.propagate(graph, MESH, {}))


@pytest.mark.usefixtures("restore_rules")
def test_a_users_broken_rule_is_found():
    rule("flip")(lambda x, /: Description(["ab"], ["ab"]))
    with pytest.raises(ps.VerificationError, match=r"^flip in layer .* differs"):
        ps.verify(plan_for(lambda _, x: x.flip(1), (None, "mp")))


def test_a_large_model_is_refused_with_advice():
    with paddle.LazyGuard():
        graph = ps.trace(Llama(**LLAMA_7B | {"layers": 1}), [InputSpec([1, 8], "int64")])
    with pytest.raises(ValueError, match=r"limit is 100,000,000\. Trace a smaller one"):
        ps.verify(ps.propagate(graph, MESH, MEGATRON))


def test_a_large_mesh_is_refused():
    with pytest.raises(ValueError, match="limit is 64"):
        ps.verify(ps.propagate(zoo.graph_of("mlp", training=False), ps.Mesh(dp=65), {}))
