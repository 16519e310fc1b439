"""`search` finds the same optimum as brute force, and matches Megatron's plan on a large model."""

import os
import signal
import threading
from functools import cache
from itertools import product
from math import inf

import highspy
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import paddle_spmd as ps
from paddle_spmd._planning.search import clock, tables
from tests import zoo
from tests.marks import forward_and_training
from tests.models import MEGATRON, MLP, Calls, linear
from tests.zoo import SLOW_CPUS, SLOW_DEVICES

MESH_1D, MESH_2D = ps.Mesh(mp=2), ps.Mesh(dp=2, mp=2)


def chain():
    return nn.Sequential(linear(8, 16), nn.ReLU(), linear(16, 4))


def normed():
    return Calls(lambda layer, x: nn.functional.normalize(layer.linear(x)) + x, width=8)


def convolved():
    return nn.Sequential(nn.Conv2D(2, 4, 3, bias_attr=False), nn.Flatten(), linear(16, 2))


# The factory, input shape, mesh and cluster of problems that are small enough for brute force.
SMALL_PROBLEMS = {
    "chain": (chain, [4, 8], MESH_2D, SLOW_DEVICES),
    "chain_on_cpus": (chain, [4, 8], MESH_2D, SLOW_CPUS),
    "uneven": (chain, [3, 8], ps.Mesh(mp=3), SLOW_DEVICES),
    "gated": (lambda: MLP(8, 16), [2, 4, 8], MESH_1D, SLOW_DEVICES),
    "normed": (normed, [4, 8], MESH_2D, SLOW_DEVICES),
    "convolved": (convolved, [2, 2, 4, 4], MESH_1D, SLOW_DEVICES),
}


def every_spec(ndim, mesh):
    """Returns the specs that shard each dimension over at most one mesh axis."""
    specs = product([None, *mesh], repeat=ndim)
    return [spec for spec in specs if all(spec.count(axis) <= 1 for axis in mesh)]


def every_plan(graph, mesh, cluster, ndim_by_key):
    choices = product(*(every_spec(ndim, mesh) for ndim in ndim_by_key.values()))
    return [
        ps.propagate(graph, mesh, dict(zip(ndim_by_key, specs, strict=True)), cluster=cluster)
        for specs in choices
    ]


def pareto_front(plans):
    """Returns each safe plan that is faster than all smaller ones, in order of memory.

    These plans' sizes are the only memory limits at which the optimum changes.
    """
    front, best_seconds = [], inf
    for plan in sorted(plans, key=lambda plan: (plan.memory_bytes, plan.seconds)):
        if plan.seconds < best_seconds and not ps.check(plan):
            front.append(plan)
            best_seconds = plan.seconds
    return front


def assert_optimal_at_every_limit(plans):
    """Compares `search` with brute force, given every plan of one graph, mesh and cluster."""
    graph, mesh, cluster = plans[0].graph, plans[0].mesh, plans[0].cluster
    front = pareto_front(plans)
    optimum_by_limit = {plan.memory_bytes: plan for plan in front}
    optimum_by_limit[None] = front[-1]
    for limit, optimum in optimum_by_limit.items():
        found = ps.search(graph, mesh, limit, cluster=cluster)
        assert found.seconds == pytest.approx(optimum.seconds, rel=1e-9), limit
        assert limit is None or found.memory_bytes <= limit
        assert found in plans
        assert ps.check(found) == []

    least = front[0].memory_bytes
    with pytest.raises(ps.NoPlanError, match=f"least that would is {least} bytes") as caught:
        ps.search(graph, mesh, least - 1, cluster=cluster)
    assert caught.value.least_memory_bytes == least


@cache
def small_plans(name, training):
    factory, shape, mesh, cluster = SMALL_PROBLEMS[name]
    graph = ps.trace(factory(), [InputSpec(shape, name="x")], training=training)
    ndim_by_key = {key: len(value.shape) for key, value in graph.sources.items()}
    return every_plan(graph, mesh, cluster, ndim_by_key)


@forward_and_training
@pytest.mark.parametrize("name", SMALL_PROBLEMS)
def test_search_equals_brute_force(name, training):
    assert_optimal_at_every_limit(small_plans(name, training))


@pytest.mark.slow
@forward_and_training
@pytest.mark.parametrize("name", SMALL_PROBLEMS)
def test_search_with_a_pinned_input_equals_brute_force(name, training):
    optimum_by_pin = {}
    for plan in sorted(small_plans(name, training), key=lambda plan: plan.seconds):
        if plan.shardings["x"] not in optimum_by_pin and not ps.check(plan):
            optimum_by_pin[plan.shardings["x"]] = plan
    assert optimum_by_pin
    for pin, optimum in optimum_by_pin.items():
        found = ps.search(optimum.graph, optimum.mesh, pinned={"x": pin}, cluster=optimum.cluster)
        assert found.shardings["x"] == pin
        assert found.seconds == pytest.approx(optimum.seconds, rel=1e-9)


@pytest.mark.slow
@forward_and_training
@pytest.mark.parametrize("bandwidth", [20_000, 100_000, 1_000_000])
def test_repeated_layers_share_the_best_choice(bandwidth, training):
    blocks = [nn.Sequential(linear(8, 16), nn.ReLU(), linear(16, 8)) for _ in range(7)]
    model = nn.Sequential(
        ("first", linear(12, 8)), ("blocks", nn.Sequential(*blocks)), ("last", linear(8, 256))
    )
    graph = ps.trace(model, [InputSpec([6, 12], name="x")], training=training)
    cluster = ps.Cluster(flops=1e6, memory_bandwidth=1e6, link=ps.Link(bandwidth, 1e-6))
    keys = "x", "first.weight", "blocks.*.0.weight", "blocks.*.2.weight", "last.weight"
    assert_optimal_at_every_limit(every_plan(graph, MESH_1D, cluster, dict.fromkeys(keys, 2)))


@pytest.mark.slow
def test_the_plan_for_a_7b_llama_is_no_slower_than_megatrons():
    _, graph = zoo.llama_7b()
    mesh = ps.Mesh(dp=2, mp=4)
    megatron = ps.propagate(graph, mesh, {"ids": ("dp", None)} | MEGATRON)
    best = ps.search(graph, mesh, memory_bytes=megatron.memory_bytes)
    assert best.seconds <= megatron.seconds
    assert best.memory_bytes <= megatron.memory_bytes
    assert ps.check(best) == []
    assert len({best.shardings[f"layers.{index}.attn.o.weight"] for index in range(32)}) == 1


def test_a_pin_that_is_a_hazard_is_explained():
    graph = ps.trace(Calls(lambda _, x: x.logsumexp(0)), [InputSpec([4, 4], name="x")])
    with pytest.raises(ps.NoPlanError, match=r"every plan .* logsumexp") as caught:
        ps.search(graph, MESH_1D, pinned={"x": ("mp", None)})
    assert caught.value.least_memory_bytes is None


def test_a_memory_limit_must_be_a_number():
    with pytest.raises(ValueError, match="memory_bytes must be a number"):
        ps.search(zoo.graph_of("llama", training=True), MESH_1D, "80GB")


def test_running_out_of_time_is_explained():
    with pytest.raises(TimeoutError, match="Raise time_limit"):
        ps.search(zoo.graph_of("llama", training=True), MESH_1D, 70_000, time_limit=0)


def test_a_hazard_is_avoided_in_repeated_layers_that_move_the_sharded_dimension():
    """Each block rotates the dimensions, and Paddle's norm of a sharded dimension is wrong."""

    def rotate(layer, x):
        scale = paddle.linalg.norm(x, 2, axis=0, keepdim=True)
        return (x * scale + layer.linear.bias * layer.linear.weight.sum()).transpose([1, 2, 3, 0])

    model = nn.Sequential(*(Calls(rotate) for _ in range(6)))
    graph = ps.trace(model, [InputSpec([4, 4, 4, 4], name="x")])
    unsafe = ps.propagate(graph, MESH_1D, {"x": (None, None, None, "mp")}, cluster=SLOW_DEVICES)
    assert ps.check(unsafe)
    assert ps.check(ps.search(graph, MESH_1D, cluster=SLOW_DEVICES)) == []


@pytest.mark.slow
def test_a_pruned_search_on_a_large_mesh_is_no_slower_than_hand_made_plans(monkeypatch):
    monkeypatch.setattr(tables, "_MAX_EXACT_ROWS", 0)
    _, graph = zoo.llama_7b()
    mesh, batch = ps.Mesh(dp=8, mp=8), {"ids": ("dp", None)}
    fully_sharded = {
        key: tuple(axis or "dp" for axis in spec)
        for key, spec in MEGATRON.items()
        if len(spec) == 2
    }
    for shardings in MEGATRON, fully_sharded:
        hand_made = ps.propagate(graph, mesh, batch | shardings, cluster="h100")
        best = ps.search(graph, mesh, hand_made.memory_bytes, cluster="h100")
        assert best.seconds <= hand_made.seconds
        assert best.memory_bytes <= hand_made.memory_bytes
        assert ps.check(best) == []
        assert "A better plan may exist" in best.assumptions[0]


def test_the_time_limit_holds_while_the_alternatives_are_listed(monkeypatch):
    ticks, said = iter(range(10**9)), []
    monkeypatch.setattr(clock, "monotonic", lambda: next(ticks) / 10)
    with pytest.raises(TimeoutError, match="while listing the ways"):
        ps.search(zoo.graph_of("llama", training=True), MESH_2D, time_limit=9, progress=said.append)
    assert said[0] == "Listing the ways to run each op"
    assert said[1].startswith(f"{said[0]} (")


def test_ctrl_c_does_not_wait_for_a_solver_that_ignores_it(monkeypatch):
    released, has_returned = threading.Event(), threading.Event()

    def run(solver):
        os.kill(os.getpid(), signal.SIGINT)
        released.wait()
        has_returned.set()

    monkeypatch.setattr(highspy.Highs, "run", run)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ps.search(zoo.graph_of("llama", training=False), MESH_1D)
        assert not has_returned.is_set()
    finally:
        released.set()
        signal.signal(signal.SIGINT, previous)
