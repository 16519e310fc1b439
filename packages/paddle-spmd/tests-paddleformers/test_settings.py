"""PaddleFormers and fleet accept the settings that `tune` prints, and refuse what it warns of."""

from dataclasses import fields

import formers
import paddle
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.base import topology
from paddle.distributed.fleet.meta_parallel.parallel_layers.pp_layers import SegmentLayers
from paddleformers.trainer import TrainingArguments
from tests.configs import LLAMA_8B, MIXTRAL

import paddle_spmd as ps

DENSE, SPARSE = map(ps.ModelSpec.from_config, (LLAMA_8B, MIXTRAL))
JOB = {"cluster": "h200", "global_batch": 64, "seq_len": 4096}


class _Initialized(Exception):
    """Ends the trainer's setup where it would connect the ranks."""


@pytest.fixture
def start_trainer(monkeypatch, tmp_path):
    """Returns the arguments and the strategy of a job that believes it has the layout's ranks."""

    def start(estimate):
        seen = {}

        def init(*, strategy, **_):
            seen["strategy"] = strategy
            raise _Initialized

        monkeypatch.setattr(paddle.distributed, "get_world_size", lambda: estimate.layout.devices)
        monkeypatch.setattr(fleet, "init", init)
        arguments = object.__new__(TrainingArguments)
        with pytest.raises(_Initialized):
            arguments.__init__(output_dir=str(tmp_path), device="cpu", **estimate.trainer_arguments)
        return arguments, seen["strategy"]

    return start


def winners(model):
    """Returns the best estimate for each way to divide 16 devices, and each ZeRO stage."""
    best = {}
    for fp32_gradients in False, True:
        for found in ps.tune(model, devices=16, fp32_gradients=fp32_gradients, **JOB):
            layout = found.layout
            key = layout.tp, layout.pp, layout.ep, layout.zero, layout.sequence_parallel
            best.setdefault((*key, fp32_gradients), found)
    return [found for found in best.values() if found.layout.zero or found.layout.dp < 16]


@pytest.mark.parametrize("model", [DENSE, SPARSE], ids=["dense", "experts"])
def test_the_trainer_derives_the_printed_degrees_and_batch(model, start_trainer):
    estimates = winners(model)
    assert len(estimates) > 20
    for estimate in estimates:
        arguments, strategy = start_trainer(estimate)
        printed = fleet.DistributedStrategy()
        printed.hybrid_configs = estimate.hybrid_configs
        for name in estimate.hybrid_configs.keys() - {"order"}:
            assert strategy.hybrid_configs[name] == printed.hybrid_configs[name], estimate
        assert strategy.hybrid_parallel_order[-1] == printed.hybrid_parallel_order[-1] == "mp"
        replicas = arguments.data_parallel_size * arguments.sharding_parallel_size
        batch = arguments.per_device_train_batch_size * arguments.gradient_accumulation_steps
        assert replicas * batch == JOB["global_batch"]


def test_fleets_topology_has_the_modelled_groups():
    configs = ps.estimate(DENSE, ps.Layout(dp=2, tp=4, pp=2, zero=1), **JOB).hybrid_configs
    names = {"dp": "data", "pp": "pipe", "sharding": "sharding", "sep": "sep", "mp": "model"}
    degrees = [configs.get(f"{axis}_degree", 1) for axis in configs["order"]]
    grid = topology.CommunicateTopology([names[axis] for axis in configs["order"]], degrees)
    first_groups = [grid.get_comm_list(name)[0] for name in ("model", "sharding", "pipe")]
    assert first_groups == [[0, 1, 2, 3], [0, 4], [0, 8]]


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (DENSE, ps.Layout(dp=2, pp=2, zero=2)),
        (SPARSE, ps.Layout(dp=8, ep=4)),
        (SPARSE, ps.Layout(dp=2, tp=4, ep=2, zero=1, sequence_parallel=True)),
    ],
    ids=["pipeline_with_zero_2", "experts_without_zero", "ep_below_tp"],
)
def test_the_trainer_refuses_what_is_warned_of(model, layout, start_trainer):
    estimate = ps.estimate(model, layout, **JOB)
    assert estimate.warnings
    with pytest.raises((ValueError, AssertionError, NotImplementedError)):
        start_trainer(estimate)


def test_the_model_arguments_are_ones_that_paddleformers_reads():
    from paddleformers.transformers.configuration_utils import LlmMetaConfig

    config = formers.build("llama").config
    known = {*vars(config), *LlmMetaConfig._get_defaults(), "pp_seg_method"}
    estimate = ps.estimate(DENSE, ps.Layout(pp=3, vpp=4), **JOB)
    assert estimate.model_arguments.keys() <= known
    assert estimate.model_arguments["num_empty_layers_add_in_tail"] == 4
    assert estimate.trainer_arguments.keys() <= {field.name for field in fields(TrainingArguments)}


def test_fleet_splits_unequal_stages_as_they_were_estimated():
    estimate = ps.estimate(DENSE, ps.Layout(pp=5), **JOB)
    parts = ["embedding", *["layer"] * DENSE.layers, "norm", "head"]
    starts = list(map(int, estimate.model_arguments["pp_seg_method"].strip("[]").split(",")))
    bounds = SegmentLayers(parts, 5, starts).do_segment()
    counts = [parts[bounds[stage] : bounds[stage + 1]].count("layer") for stage in range(5)]
    assert tuple(counts) == estimate.stage_layers
