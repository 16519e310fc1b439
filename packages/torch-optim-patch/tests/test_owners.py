"""Steps by owners, on real ranks, against the unsharded run and against `gather=True`."""

import random
from collections import Counter
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from torch_optim_patch import patch
from torch_optim_patch._sharding.shard import full_tensor
from torch_optim_patch._swap.owners import step_cost
from torch_optim_patch._trial.costs import StepCosts, state_bytes
from torch_optim_patch._trial.optimizers import OptimizerSpec
from torch_optim_patch._trial.training import FixedGradientModel, Trial

from . import custom_optimizers
from .meshes import ByColumns, OnTwoByTwo, two_by_two_mesh
from .trials import SHAPES, custom_trial, error_message, quick_only, trained

UNEVEN = [(13, 10), (3, 7, 5), (7, 13), (5,), (1, 8)]  # with a stack of experts' matrices
MATRICES = [(13, 10), (7, 13), (1, 8), (6, 6)]
GALORE = {"rank": 3, "update_proj_gap": 2, "scale": 1.0, "projection_type": "std"}


def owned(name, shapes=UNEVEN, gather="owner", dtype=torch.float32, **arguments):
    return Trial(OptimizerSpec(name, {"lr": 0.01, **arguments}, gather=gather), shapes, dtype)


TRIALS = {
    "SOAP": owned("pytorch_optimizer:SOAP", precondition_frequency=2),
    "GaLore": owned("pytorch_optimizer:GaLore", MATRICES, **GALORE),
    "Shampoo": owned("pytorch_optimizer:ScalableShampoo", start_preconditioning_step=1),
    "Muon": owned("torch.optim:Muon", MATRICES),
    "Muon by default": owned("torch.optim:Muon", MATRICES, gather=False),
    "Muon, bfloat16": owned("torch.optim:Muon", MATRICES, False, torch.bfloat16),
    "Lamb": owned("tests.custom_optimizers:Lamb"),
    "changes gradients first": owned("tests.custom_optimizers:NormalizedAdam"),
    "counters": owned("tests.custom_optimizers:CountsEverywhere"),
    "constructor's state": owned("torch.optim:Adagrad", initial_accumulator_value=0.5),
    "schedulefree": owned("schedulefree:AdamWScheduleFree"),
    "bitsandbytes' LAMB": owned("bitsandbytes.optim:LAMB", SHAPES),
    "torchao": owned("torchao.optim:AdamW8bit", [(33, 256), (5,), (17, 256)]),
}


def with_gather(trial, gather):
    return replace(trial, make_optimizer=replace(trial.make_optimizer, gather=gather))


def unpatched(trial):
    return Trial(replace(trial.make_optimizer, patched=False), trial.shapes, trial.dtype)


def check_everything(ranks, other_ranks, folder, trial, world_size, form):
    _, expected = ranks(1, unpatched(trial).run_unsharded)
    assert ranks(world_size, trial.train_and_save, folder, form)[1] == expected
    assert other_ranks(world_size, trial.resume, folder, form) == expected
    under_fsdp = Trial(trial.make_optimizer, trial.shapes, trial.dtype)
    assert other_ranks(3, under_fsdp.resume, folder, form) == expected


@pytest.mark.parametrize("name", quick_only(["Lamb"], list(TRIALS)))
def test_the_bits_are_those_of_an_unsharded_run_at_any_world_size(
    ranks, other_ranks, tmp_path, name
):
    check_everything(ranks, other_ranks, tmp_path, TRIALS[name], 2, "sharded")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["async", "flattened", "full", "full everywhere"])
@pytest.mark.parametrize("name", ["SOAP", "GaLore", "torchao"])
def test_other_forms_of_checkpoint(ranks, other_ranks, tmp_path, name, form):
    check_everything(ranks, other_ranks, tmp_path, TRIALS[name], 2, form)


MESHES = {
    "hsdp": OnTwoByTwo,
    "fsdp over rows": partial(OnTwoByTwo, tp_dim=0),
    "fsdp over columns": partial(OnTwoByTwo, tp_dim=1),
    "uneven columns": ByColumns,
}


@pytest.mark.slow
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize(("name", "form"), [("SOAP", "full"), ("Muon by default", "sharded")])
def test_other_meshes(ranks, other_ranks, tmp_path, name, form, mesh):
    shapes = [(12, 10), (8, 14), (4, 6), (16, 2), (4, 4)] + [(4, 6, 5)] * (name == "SOAP")
    trial = MESHES[mesh](TRIALS[name].make_optimizer, shapes)
    check_everything(ranks, other_ranks, tmp_path, trial, 4, form)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["sharded", "full"])
@pytest.mark.parametrize(("saves", "loads"), [(True, "owner"), ("owner", True), (True, True)])
@pytest.mark.parametrize("name", ["SOAP", "GaLore"])
def test_the_two_modes_read_each_others_checkpoints(ranks, tmp_path, name, saves, loads, form):
    _, expected = ranks(2, with_gather(TRIALS[name], saves).train_and_save, tmp_path, form)
    assert ranks(3, with_gather(TRIALS[name], loads).resume, tmp_path, form) == expected


@pytest.mark.slow
@pytest.mark.on_ranks(4)
@pytest.mark.parametrize("seed", range(6))
def test_any_placements_dtypes_buckets_and_missing_gradients(seed):
    choose, mesh = random.Random(seed), two_by_two_mesh()
    torch.manual_seed(seed)
    plain, sharded = [], []
    for _ in range(9):
        shape = [choose.randint(1, 7) for _ in range(choose.randint(1, 3))]
        values = torch.randn(shape).to(
            choose.choice([torch.float32, torch.bfloat16, torch.float64])
        )
        plain.append(torch.nn.Parameter(values.clone()))
        if on := choose.choice([mesh, mesh, mesh["dp"], mesh["tp"], None]):
            options = [Replicate(), *map(Shard, range(len(shape)))]
            values = distribute_tensor(values, on, [choose.choice(options) for _ in range(on.ndim)])
        sharded.append(torch.nn.Parameter(values))
    reference = custom_optimizers.Lamb(plain)
    bucket_bytes = choose.choice([1, 200, 1 << 20])
    optimizer = patch(custom_optimizers.Lamb(sharded), gather="owner", bucket_bytes=bucket_bytes)
    for _ in range(3):
        for p, q in zip(plain, sharded, strict=True):
            p.grad = q.grad = torch.randn_like(p) if choose.random() < 0.8 else None
            if p.grad is not None and hasattr(q, "placements"):
                q.grad = distribute_tensor(p.grad, q.device_mesh, q.placements)
        reference.step()
        optimizer.step()
    assert [full_tensor(q).tolist() for q in sharded] == [p.tolist() for p in plain]


def costs(trial, **options):
    model, optimizer = unpatched(trial).build(seed=0)
    patch(optimizer, gather=trial.make_optimizer.gather, **options)
    trial.train(model, optimizer, range(2))
    model(2).backward()
    with StepCosts() as counted:
        optimizer.step()
    return counted, state_bytes(optimizer)


@pytest.mark.slow
@pytest.mark.on_ranks(4)
@pytest.mark.parametrize("name", ["SOAP", "Muon", "Muon by default"])
def test_a_rank_does_its_share_in_two_collectives(name):
    trial = replace(TRIALS[name], shapes=[(16, 16)] * 16)
    (ours, our_state), (theirs, their_state) = costs(trial), costs(with_gather(trial, True))
    assert 0 < ours.flops <= 0.32 * theirs.flops
    assert 0 < our_state <= 0.32 * their_state
    assert ours.collectives == 2


@pytest.mark.slow
@pytest.mark.on_ranks(2)
def test_extra_memory_follows_the_bucket_and_not_the_model():
    matrix = 64 * 64 * 4
    counted, _ = costs(replace(TRIALS["Lamb"], shapes=[(64, 64)] * 64), bucket_bytes=matrix)
    assert counted.peak_bytes <= 12 * matrix, counted.peak_bytes / matrix
    assert counted.collectives == 64


@pytest.mark.on_ranks(2)
def test_owners_are_balanced_by_cost_and_not_by_count():
    trial = replace(TRIALS["Lamb"], shapes=[(8, 8)] * 5 + [(32, 32)])
    counts = [None, None]
    dist.all_gather_object(counts, len(trained(trial, steps=1)[1].state))
    assert sorted(counts) == [1, 5]


@given(st.lists(st.integers(1, 300), max_size=4))
def test_a_larger_parameter_costs_more(shape):
    for dim in range(len(shape)):
        assert step_cost([size + (i == dim) for i, size in enumerate(shape)]) > step_cost(shape)
    assert step_cost(shape) >= prod(shape)


@pytest.mark.on_ranks(2)
def test_Muons_state_stays_sharded_under_its_own_key():
    model, optimizer = trained(TRIALS["Muon by default"])
    for index, param in enumerate(model.parameters()):
        ((key, momentum),) = optimizer.state_dict()["state"][index].items()
        assert (key, momentum.placements) == ("momentum_buffer", param.placements)


@pytest.mark.slow
@pytest.mark.on_ranks(2)
@pytest.mark.parametrize(
    "name", ["tests.custom_optimizers:ClipsRarely", "prodigyopt:Prodigy", "torch.optim:LBFGS"]
)
def test_an_optimizer_that_couples_its_parameters_is_refused(name):
    message = error_message(owned(name, lr=1.0).build, seed=0)
    assert "gather=True" in message
    assert '"owner"' not in message


@pytest.mark.slow
@pytest.mark.on_ranks(2)
def test_a_refusal_names_the_cheapest_mode_that_is_right():
    assert 'gather="owner"' in error_message(with_gather(TRIALS["SOAP"], False).build, seed=0)
    assert "owner" not in error_message(custom_trial("ClipsRarely").build, seed=0)


@pytest.mark.on_ranks(2)
def test_a_closure_is_refused_only_where_it_would_change_the_result():
    def with_closure(name):
        model, optimizer = custom_trial(name, gather="owner").build(seed=0)
        return optimizer.step(lambda: model(0).backward() or 3.0)

    assert with_closure("CountsEverywhere") == 3.0
    assert "its closure" in error_message(with_closure, "UsesTheLoss")


def with_seeds(trial, by_rank):
    """Return the final weights, which must be equal on all ranks, and the next random number."""
    model, optimizer = trial.build(seed=0)
    seed = 7 + dist.get_rank() * by_rank
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    weights, everyones = trial.train(model, optimizer, range(3)), [None] * dist.get_world_size()
    dist.all_gather_object(everyones, (weights, torch.rand(()).item()))
    assert all(other == weights for other, _ in everyones)
    assert len({draw for _, draw in everyones}) == (dist.get_world_size() if by_rank else 1)
    return weights


@pytest.mark.slow
@pytest.mark.parametrize("gather", [True, "owner"])
@pytest.mark.parametrize("name", ["pytorch_optimizer:Kron", "tests.custom_optimizers:Jitters"])
def test_random_draws_follow_rank_0_at_any_world_size(ranks, name, gather):
    trial = owned(name, MATRICES, gather)
    on_replicas = OnTwoByTwo(trial.make_optimizer, MATRICES)
    assert ranks(2, with_seeds, trial, False) == ranks(4, with_seeds, on_replicas, True)


@pytest.mark.on_ranks(2)
def test_each_parameter_gets_its_own_noise():
    torch.manual_seed(0)
    trial = owned("tests.custom_optimizers:Jitters", [(4, 4)] * 4)
    model, optimizer = trial.build(seed=0)
    for p in model.parameters():
        p.detach().fill_(1)
    assert max(Counter(map(tuple, trial.train(model, optimizer, range(1)))).values()) == 1


@pytest.mark.slow
@pytest.mark.on_ranks(2)
def test_a_schedule_free_optimizers_eval_runs_on_the_owners():
    def evaluated(model, optimizer):
        trial.train(model, optimizer, range(3))
        optimizer.eval()
        return [full_tensor(p).tolist() for p in model.parameters()]

    trial = TRIALS["schedulefree"]
    model = FixedGradientModel(trial.shapes, trial.dtype, seed=0)
    reference = replace(trial.make_optimizer, patched=False)(model.parameters())
    assert evaluated(*trial.build(seed=0)) == evaluated(model, reference)


@pytest.mark.on_ranks(2)
def test_one_ranks_state_dict_is_not_taken_for_all_the_state():
    _, optimizer = trained(TRIALS["Lamb"])
    first = [optimizer.state_dict()]
    dist.broadcast_object_list(first)
    assert "its owner was given no state" in error_message(optimizer.load_state_dict, first[0])


@pytest.mark.on_ranks(2)
def test_a_new_group_leaves_the_earlier_owners_their_state():
    mesh, runs = init_device_mesh("cpu", (2,)), []
    for place in (
        (lambda tensor: tensor),
        partial(distribute_tensor, device_mesh=mesh, placements=[Shard(0)]),
    ):
        params = [torch.nn.Parameter(place(torch.ones(size, size))) for size in (2, 3, 9)]
        optimizer = patch(custom_optimizers.Lamb(params[:2]), gather="owner")
        for step in range(4):
            if step == 2:
                optimizer.add_param_group({"params": params[2:]})
            for p in params:
                p.grad = place(torch.arange(p.numel()).view(p.shape).add(step).sin())
            optimizer.step()
        runs.append([full_tensor(p).tolist() for p in params])
    assert runs[0] == runs[1]


@pytest.mark.parametrize("options", [{"gather": "owners"}, {"bucket_bytes": 0}])
def test_a_mistyped_mode_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        patch(torch.optim.SGD(torch.nn.Linear(1, 1).parameters()), **options)
