"""A model's own placements seed its plan, and the reshards in its `forward` are kept."""

import json
from collections import Counter

import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import InputSpec
from typer.testing import CliRunner

import paddle_spmd as ps
from paddle_spmd._cli import app
from tests.models import Calls

GRID = dist.ProcessMesh([[0, 1], [2, 3]], ["dp", "mp"])
X = [InputSpec([4, 8, 16], name="x")]


def mlp():
    return nn.Sequential(
        ("norm", nn.LayerNorm(16)),
        ("up", nn.Linear(16, 32)),
        ("act", nn.GELU()),
        ("down", nn.Linear(32, 16)),
    )


def by_shard_tensor():
    model = mlp()
    for layer, name, dim in (
        (model.up, "weight", 1),
        (model.up, "bias", 0),
        (model.down, "weight", 0),
    ):
        sharded = dist.shard_tensor(getattr(layer, name), GRID, [dist.Replicate(), dist.Shard(dim)])
        setattr(layer, name, sharded)
    return model


def by_shard_layer():
    dims = {"up": {"weight": 1, "bias": 0}, "down": {"weight": 0}}

    def shard(path, layer, mesh):
        for name, dim in dims.get(path, {}).items():
            placements = [dist.Replicate(), dist.Shard(dim)]
            setattr(layer, name, dist.shard_tensor(getattr(layer, name), mesh, placements))

    return dist.shard_layer(mlp(), GRID, shard)


def by_parallelize(**more):
    plan = {"up": dist.ColWiseParallel(), "down": dist.RowWiseParallel()} | more
    return dist.parallelize(mlp(), mesh=GRID, config={"mp_config": {"parallelize_plan": plan}})[0]


@pytest.fixture(autouse=True)
def _restore_the_global_mesh():
    before = dist.auto_parallel.get_mesh()
    yield
    dist.auto_parallel.set_mesh(before)


@pytest.mark.parametrize("build", [by_shard_tensor, by_shard_layer, by_parallelize])
def test_placements_give_the_plan_that_the_same_shardings_do(build, tmp_path):
    with paddle.LazyGuard():
        model = build()
    plan = ps.propagate(ps.trace(model, X, training=True))
    shardings = {"up.weight": (None, "mp"), "up.bias": ("mp",), "down.weight": ("mp", None)}
    expected = ps.propagate(ps.trace(mlp(), X, training=True), ps.Mesh(dp=2, mp=2), shardings)
    assert (plan.mesh, plan.shardings) == (expected.mesh, expected.shardings)
    assert plan.collectives == expected.collectives != []
    assert any("Nothing is sharded over 'dp'" in sentence for sentence in plan.assumptions)
    plan.save(tmp_path / "plan.json")
    assert ps.propagate(ps.Plan.load(tmp_path / "plan.json").graph) == plan


def test_a_key_overrides_a_placement_and_search_keeps_the_rest():
    graph = ps.trace(by_shard_tensor(), X)
    assert ps.propagate(graph, shardings={"up.bias": (None,)}).shardings["up.bias"] == (None,)
    assert ps.search(graph).shardings["down.weight"] == ("mp", None)
    assert ps.propagate(graph, ps.Mesh(mp=8)).mesh == ps.Mesh(mp=8)
    with pytest.raises(ValueError, match=r"sharded on Mesh\(dp=2, mp=2\), .* no axis 'mp'"):
        ps.propagate(graph, ps.Mesh(tp=2))
    with pytest.raises(ValueError, match="no placements of its own"):
        ps.propagate(ps.trace(mlp(), X))


def test_sequence_parallelism_turns_the_all_reduce_into_a_gather_and_a_scatter():
    def function(layer, x):
        sequence = [dist.Shard(0), dist.Shard(1)]
        x = layer.mlp.norm(dist.shard_tensor(x, GRID, sequence))
        x = dist.reshard(x, GRID, [dist.Shard(0), dist.Replicate()])
        x = layer.mlp.act(layer.mlp.up(x)) @ layer.mlp.down.weight
        return dist.reshard(x, GRID, sequence).sin()

    model = Calls(function)
    model.mlp = by_shard_tensor()
    plan = ps.propagate(ps.trace(model, X, training=True), cluster="h100")
    found = Counter((c.phase, c.kind) for c in plan.collectives if c.reason.startswith("reshard"))
    assert found == {
        ("forward", "all_gather"): 1,
        ("forward", "reduce_scatter"): 1,
        ("backward", "all_gather"): 1,
        ("backward", "reduce_scatter"): 1,
    }
    assert plan.outputs == [ps.Sharding.of(("dp", "mp", None))]
    assert ps.verify(plan).error < 1e-9


def test_a_hook_that_sets_one_mesh_axis_leaves_the_other():
    model = by_parallelize(up=dist.ColWiseParallel(gather_output=True))
    plan = ps.propagate(ps.trace(model, X), shardings={"x": ("dp", None, None)})
    assert plan.collectives[0].reason == "reshard needs x as [dp, -, -], not [dp, -, mp]"


def test_paddles_own_sequence_parallel_hooks_are_explained():
    model = by_parallelize(norm=dist.SequenceParallelEnable())
    plan = ps.propagate(ps.trace(model, X), shardings={"x": ("dp", None, None)}, cluster="h100")
    assert plan.collectives[0].reason == "reshard needs x as [-, dp, -], not [mp, dp, -]"


def normalized():
    model = Calls(lambda layer, x: F.normalize(layer.linear(x), axis=-1), width=16)
    model.linear.weight = dist.shard_tensor(
        model.linear.weight, GRID, [dist.Replicate(), dist.Shard(1)]
    )
    return model, X


def test_check_needs_no_mesh_and_no_shardings():
    result = CliRunner().invoke(app, ["check", "tests.test_annotated:normalized", "--json"])
    report = json.loads(result.stdout)
    assert (result.exit_code, report["mesh"]) == (1, {"dp": 2, "mp": 2})
    assert [hazard["op"] for hazard in report["hazards"]] == ["p_norm"]


def test_the_commands_pass_inputs_by_keyword():
    inputs = "--input", "x=8x4", "--input", "labels=8:int64", "--mesh", "dp=2", "--training"
    result = CliRunner().invoke(app, ["check", "tests.test_gpu_programs:Scored", *inputs])
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "No known hazard.")


def too_large():
    return nn.Linear(2**17, 2**17), [InputSpec([1, 2**17])]


@pytest.mark.parametrize("command", ["explain", "check", "plan"])
def test_a_plan_that_exceeds_the_memory_says_so_first(command):
    options = "--mesh", "mp=2", "--cluster", "h100", "--training"
    result = CliRunner().invoke(app, [command, "tests.test_annotated:too_large", *options])
    assert result.stdout.startswith("The plan does not fit: it needs")
    assert "The optimizer is AdamW" in result.stdout
