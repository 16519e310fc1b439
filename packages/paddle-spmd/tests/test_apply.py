"""A plan that is applied on real gloo ranks produces the serial loss and gradients."""

import copy
import warnings
from math import prod

import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import paddle_spmd as ps
from tests import zoo
from tests.comparison import compare, observe
from tests.models import MEGATRON, Calls
from tests.ranks import RankError

MESH_1D, MESH_2D = ps.Mesh(mp=2), ps.Mesh(dp=2, mp=2)


def observe_plan(name, plan):
    def shard(layer, inputs):
        with warnings.catch_warnings(action="error"):
            ps.apply(plan, layer)
        for key, parameter in layer.named_parameters():
            shape = ps.Sharding.of(plan.shardings[key]).local_shape(parameter.shape, plan.mesh)
            assert parameter._local_value().size <= prod(shape)
        return inputs

    return observe(lambda: zoo.build(name), zoo.inputs(name), shard, training=True)


def assert_matches_serial_run(pool, name, plan):
    outcome = compare(pool, observe_plan, name, plan)
    assert outcome.kind == "right", (outcome.message, plan.shardings)


def assert_random_plans_match_serial_run(pool, name, mesh):
    plans = list(zoo.safe_random_plans(name, mesh, range(10), cluster="cpu", dynamic=True))
    assert plans
    for plan in plans:
        assert_matches_serial_run(pool, name, plan)


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.MODELS)
def test_a_searched_plan_on_two_ranks(name, two_ranks):
    plan = ps.search(zoo.graph_of(name, training=True), MESH_1D, cluster=zoo.SLOW_CPUS)
    assert plan.collectives
    assert_matches_serial_run(two_ranks, name, plan)


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.MODELS)
def test_random_plans_on_two_ranks(name, two_ranks):
    assert_random_plans_match_serial_run(two_ranks, name, MESH_1D)


@pytest.mark.slow
def test_megatrons_plan_on_four_ranks(four_ranks):
    graph = zoo.graph_of("llama", training=True)
    plan = ps.propagate(graph, MESH_2D, {"x": ("dp", None)} | MEGATRON)
    assert_matches_serial_run(four_ranks, "llama", plan)


@pytest.mark.slow
def test_a_searched_plan_on_four_ranks(four_ranks):
    plan = ps.search(zoo.graph_of("llama", training=True), MESH_2D, cluster=zoo.SLOW_CPUS)
    assert_matches_serial_run(four_ranks, "llama", plan)


@pytest.mark.slow
def test_random_plans_on_four_ranks(four_ranks):
    assert_random_plans_match_serial_run(four_ranks, "llama", MESH_2D)


def llama_ids():
    (ids,) = zoo.inputs("llama")
    return paddle.to_tensor(ids)


def train_llama(plan):
    """Returns the losses of three steps. With no plan, the model is not sharded."""
    model = zoo.build("llama")
    if plan is not None:
        ps.apply(plan, model)
    optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
    if plan is not None:
        optimizer = paddle.distributed.shard_optimizer(optimizer)
    losses = []
    for _ in range(3):
        loss = model(ids=llama_ids()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss.numpy()))
    return losses


def run_lazy_llama(plan):
    with paddle.LazyGuard():
        model = zoo.build("llama")
    return ps.apply(plan, model)(llama_ids()).numpy().shape


@pytest.fixture(params=[MEGATRON, {"x": ("mp", None)}], ids=["tensor_parallel", "data_parallel"])
def llama_plan(request):
    return ps.propagate(zoo.graph_of("llama", training=True), MESH_1D, request.param)


def test_a_sharded_model_trains_like_the_serial_one(llama_plan, two_ranks):
    serial = train_llama(plan=None)
    assert serial[-1] < serial[0]
    for losses in two_ranks.run(train_llama, llama_plan):
        assert losses == pytest.approx(serial, rel=1e-4)


def test_a_lazy_model_is_initialized(llama_plan, two_ranks):
    assert two_ranks.run(run_lazy_llama, llama_plan) == [(4, 6, 32)] * 2


@pytest.fixture
def mlp_plan():
    """Shards the batch of an input with the shape [4, 6, 8]."""
    return ps.propagate(zoo.graph_of("mlp", training=True), MESH_1D, {"x": ("mp", None, None)})


def is_output_sharded(plan, input_shape):
    output = ps.apply(plan, zoo.mlp())(paddle.ones(input_shape))
    return output.placements[0].is_shard(0)


def test_the_batch_may_have_another_size(mlp_plan, two_ranks):
    assert two_ranks.run(is_output_sharded, mlp_plan, [6, 6, 8]) == [True, True]


@pytest.mark.parametrize(
    ("shape", "message"),
    [([3, 6, 8], "3 cannot be split into 2 equal shards"), ([6, 8], "and the plan is for")],
    ids=["uneven_batch", "missing_dimension"],
)
def test_an_input_that_does_not_fit_is_explained(shape, message, mlp_plan, two_ranks):
    with pytest.raises(RankError, match=f"^ValueError: .*{message}"):
        two_ranks.run(is_output_sharded, mlp_plan, shape)


def copy_model(plan):
    copy.deepcopy(ps.apply(plan, zoo.mlp()))


def test_copying_a_sharded_model_is_refused(mlp_plan, two_ranks):
    with pytest.raises(RankError, match=r"^ValueError: .*cannot be copied"):
        two_ranks.run(copy_model, mlp_plan)


def is_compiled_output_sharded(plan):
    model = ps.apply(plan, zoo.mlp())

    def step(x):  # `paddle.distributed.to_static` calls the model in this way.
        return model(x)

    compiled = paddle.jit.to_static(step, [InputSpec([4, 6, 8])], full_graph=True)
    (output,) = paddle.utils.flatten(compiled.concrete_program.outputs)
    return output.placements[0].is_shard(0)


@pytest.mark.slow
def test_a_compiled_step_shards_its_input(mlp_plan, two_ranks):
    assert two_ranks.run(is_compiled_output_sharded, mlp_plan) == [True, True]


def run_with_jit(plan):
    paddle.jit.to_static(ps.apply(plan, zoo.mlp()))(paddle.ones([4, 6, 8]))


@pytest.mark.slow
def test_jit_on_a_cpu_is_refused(mlp_plan, two_ranks):
    with pytest.raises(RankError, match=r"(?s)^ValueError: .*Leave out paddle\.jit\.to_static"):
        two_ranks.run(run_with_jit, mlp_plan)


def warnings_from_apply(plan):
    with warnings.catch_warnings(record=True, action="always") as caught:
        ps.apply(plan, Calls(None))
    return [str(warning.message) for warning in caught]


def test_apply_warns_about_hazards(two_ranks):
    graph = ps.trace(Calls(lambda _, x: x.logsumexp(0)), [InputSpec([4, 4], name="x")])
    plan = ps.propagate(graph, MESH_1D, {"x": ("mp", None)})
    messages = two_ranks.run(warnings_from_apply, plan)[0]
    assert any("logsumexp in the top layer gives a wrong result" in text for text in messages)


def test_axes_out_of_the_meshs_order_are_refused(monkeypatch):
    monkeypatch.setattr(paddle.distributed, "get_world_size", lambda: 4)
    graph = zoo.graph_of("mlp", training=False)
    plan = ps.propagate(graph, MESH_2D, {"0.weight": (("mp", "dp"), None)})
    with pytest.raises(ValueError, match="Swap them"):
        ps.apply(plan, zoo.mlp())


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: nn.Sequential(nn.ReLU()), "'0.weight', which the layer lacks"),
        (lambda: nn.Sequential(nn.Linear(8, 8)), r"has the shape \[8, 8\]"),
        (zoo.mlp, r"needs 2 ranks, and was given \[0\]"),
    ],
    ids=["missing_weight", "other_shape", "too_few_ranks"],
)
def test_a_plan_that_does_not_fit_changes_nothing(factory, message):
    model = factory()
    plan = ps.propagate(zoo.graph_of("mlp", training=False), MESH_1D, {})
    with pytest.raises(ValueError, match=message):
        ps.apply(plan, model)
    assert not any(parameter.is_dist() for parameter in model.parameters())
