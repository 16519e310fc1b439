"""`check` against real ranks: Paddle is wrong where it warns, and right where it does not."""

from functools import cache
from pathlib import Path

import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import paddle_spmd as ps
from paddle_spmd._prediction.hazards import registry
from tests import ranks
from tests.hazard_cases import CASES, CPU_ONLY, UNDEFINED, observe
from tests.models import MEGATRON, Calls, Llama
from tests.partition_pass import partition

MESH = ps.Mesh(mp=2)


@cache
def graph_of(name):
    case = CASES[name]
    return ps.trace(case.layer(), case.input_specs(), training=case.training)


def plan_of(name, dynamic=True, **options):
    case, graph = CASES[name], graph_of(name)
    shardings = {name: spec for name, spec in case.shardings.items() if name in graph.sources}
    return ps.propagate(graph, ps.Mesh(**case.mesh), shardings, dynamic=dynamic, **options)


@pytest.mark.parametrize("axes", [1, 2])
def test_it_warns_where_paddle_fails_and_only_there(axes):
    cases = {name: case for name, case in CASES.items() if len(case.mesh) == axes}
    contained = [name for name, case in cases.items() if case.expected != UNDEFINED]
    outcomes = ranks.outcomes(observe, contained, world_size=2**axes)
    mistakes = {}
    for name, case in cases.items():
        outcome = outcomes.get(name) or ranks.outcomes(observe, [name], timeout=5)[name]
        if outcome.kind not in case.expected.kinds or case.expected.says not in outcome.message:
            mistakes[f"Paddle: {name}"] = outcome
        hazards = ps.check(plan_of(name))
        if ({hazard.kind for hazard in hazards} or {"right"}).isdisjoint(case.expected.kinds):
            mistakes[f"check: {name}"] = hazards
    assert mistakes == {}


def recurrent_plan():
    return ps.propagate(ps.trace(nn.GRU(4, 4), [InputSpec([2, 3, 4])]), MESH, {})


def run_recurrent(plan):
    with pytest.warns(UserWarning, match="rnn in the top layer crashes"):
        layer = ps.apply(plan, nn.GRU(4, 4))
    layer(paddle.ones([2, 3, 4]))


def test_a_recurrent_layer_dies_even_when_replicated():
    (crash,) = ranks.each(run_recurrent, [recurrent_plan()])
    assert "died" in crash.message


def test_every_hazard_has_a_case():
    plans = [plan_of(name, dynamic=dynamic) for name in CASES for dynamic in (False, True)]
    plans.append(recurrent_plan())
    found = {hazard.reason for plan in plans for hazard in ps.check(plan)}
    assert found == {fault.reason for known in registry._KNOWN.values() for _, fault in known}


def test_a_static_program_sums_over_an_axis_that_cuts_nothing():
    case = CASES["two axes meet on the contraction"]
    program = partition(case.layer, case.input_specs(), case.mesh, case.shardings)
    (matmul,) = (op for op in program.ops if op.name == "matmul")
    assert (matmul.operands["y"].dims_mapping, matmul.results["out"].partial) == ((0, -1), (0, 1))
    hazard = ps.check(plan_of(case.name, dynamic=False))[0]
    assert (hazard.op, hazard.kind, hazard.modes) == ("matmul", "wrong", ("static",))


def test_a_static_program_cannot_differentiate_two_axes_on_a_batch():
    case = CASES["two axes meet on the batch"]
    with pytest.raises(RuntimeError, match="matmul grad infer spmd"):
        partition(case.layer, case.input_specs(), case.mesh, case.shardings, training=True)
    (hazard,) = ps.check(plan_of(case.name, dynamic=False, cluster="h100"))
    assert (hazard.op, hazard.kind, hazard.modes) == ("matmul_grad", "crash", ("static",))


def compile_case(name):
    case = CASES[name]
    return partition(
        case.layer, case.input_specs(), case.mesh, case.shardings, training=case.training
    )


def test_some_ops_crash_only_in_a_static_program():
    says = {
        "pad another axis, gradient": "non-dist type",
        "assign by a mask, sharded": "ndim of indices",
        "interpolate": "died",
    }
    for name, crash in zip(says, ranks.each(compile_case, says), strict=True):
        assert says[name] in crash.message
        (hazard,) = ps.check(plan_of(name, dynamic=False))
        assert (hazard.kind, hazard.modes) == ("crash", ("static",))


def test_a_static_program_leaves_a_parts_gradient_sharded():
    name = "stack a sharded tensor and a whole one"
    program = compile_case(name)
    (gradient,) = (op for op in program.ops if op.name == "stack_grad")
    assert gradient.results["x_grad"][1].dims_mapping == (0, -1)
    assert program.gradients["v"].dims_mapping == (-1, -1)
    assert not [
        it for it in program.reshards if (it.shape, it.source.dims_mapping) == ((4, 6), (0, -1))
    ]
    (hazard,) = ps.check(plan_of(name, dynamic=False))
    assert (hazard.op, hazard.kind, hazard.modes) == ("stack_grad", "wrong", ("static",))
    assert ps.check(plan_of("stack a sharded tensor and an input", dynamic=False)) == []


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].expected in CPU_ONLY])
def test_a_missing_cpu_kernel_is_no_hazard_on_gpus(name):
    hazards = ps.check(plan_of(name, cluster="h100"))
    assert not [hazard for hazard in hazards if "GPU" in hazard.reason]
    assert len(hazards) < len(ps.check(plan_of(name, cluster="cpu")))


def test_by_default_a_16_bit_model_is_taken_to_run_on_gpus():
    graph = ps.trace(Calls(lambda _, x: x.flip(0)), [InputSpec([4, 4], "bfloat16", "x")])
    on_cpu, default = (
        ps.propagate(graph, MESH, {"x": ("mp", None)}, cluster=it) for it in ("cpu", "default")
    )
    assert (len(ps.check(on_cpu)), ps.check(default)) == (1, [])


def test_a_hazard_names_its_layer_and_a_fix():
    model = nn.Sequential(nn.Linear(4, 4), Calls(lambda _, x: paddle.linalg.norm(x, 2, axis=1)))
    graph = ps.trace(model, [InputSpec([2, 4])])
    (hazard,) = ps.check(ps.propagate(graph, MESH, {"0.weight": (None, "mp")}))
    assert (hazard.kind, hazard.op, hazard.layer) == ("wrong", "p_norm", "1")
    assert hazard.modes == ("static", "dynamic")
    assert str(hazard).startswith("p_norm in layer '1' gives a wrong result")
    assert str(hazard).endswith(hazard.fix)


def test_megatrons_plan_is_safe():
    graph = ps.trace(Llama(), [InputSpec([4, 6], "int64", "ids")], training=True)
    plan = ps.propagate(graph, ps.Mesh(dp=2, mp=2), {"ids": ("dp", None)} | MEGATRON)
    assert ps.check(plan) == []


def test_it_takes_only_a_plan():
    with pytest.raises(ValueError, match="expected a plan"):
        ps.check({})


def test_the_manual_lists_every_hazard():
    page = Path(__file__).parents[3] / "docs" / "paddle-spmd-hazards.md"
    text = page.read_text().replace("`", "")
    faults = {fault for known in registry._KNOWN.values() for _, fault in known}
    assert [it for it in faults if it.reason[1:] not in text or it.fix[:-1] not in text] == []
    assert text.count("\n| ") == len(faults) + 2
