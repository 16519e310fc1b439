"""State dicts that do not come from a sharded checkpoint: full, flattened, foreign and stored."""

import json
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from torch_optim_patch._sharding.shard import distribute_like, local_tensor
from torch_optim_patch._trial.launch import RankError
from torch_optim_patch._trial.optimizers import flashoptim_on_cpu
from torch_optim_patch._trial.ranks import run_ranks
from torch_optim_patch._trial.training import FixedGradientModel, Trial

from .rank_pool import RankPool

FIXTURE = Path(__file__).with_name("fixtures") / "scales-v1.json"
SHARDED, UNSHARDED = True, False

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks():
    """A pool of this module's own, since NeMo's entry point patches flashoptim's classes."""
    with closing(RankPool()) as pool:
        yield pool


def build(sharded, steps=0, **options):
    trial = Trial(partial(flashoptim_on_cpu, **options), [(13, 15)], torch.bfloat16)
    if sharded:
        model, optimizer = trial.build(seed=0)
    else:
        model = FixedGradientModel(trial.shapes, trial.dtype, seed=0)
        optimizer = trial.make_optimizer(model.parameters())
    trial.train(model, optimizer, range(steps))
    return model, optimizer


def first_moment(optimizer):
    """As flashoptim's own kernel decodes it."""
    ((param, state),) = optimizer.state.items()
    moment = state["exp_avg"].materialize()
    return moment if local_tensor(param) is param else distribute_like(moment, param).full_tensor()


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def through_full_state_dict(source_sharded, target_sharded, broadcast, **settings):
    model, source = build(source_sharded, steps=2, **settings)
    state = get_optimizer_state_dict(model, source, options=StateDictOptions(full_state_dict=True))
    model, target = build(target_sharded, **settings)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    state = {} if broadcast and dist.get_rank() else state
    set_optimizer_state_dict(model, target, state, options=options)
    return distance(first_moment(target), first_moment(source))


@pytest.mark.parametrize("broadcast", [False, True])
def test_a_full_state_dict_loads_exactly(ranks, broadcast):
    assert ranks(2, through_full_state_dict, SHARDED, SHARDED, broadcast) == 0


@pytest.mark.parametrize("broadcast", [False, True])
def test_a_full_state_dict_loads_into_an_unsharded_optimizer(ranks, broadcast):
    assert ranks(2, through_full_state_dict, SHARDED, UNSHARDED, broadcast) < 0.01


@pytest.mark.parametrize("broadcast", [False, True])
def test_an_unsharded_runs_scales_are_refused_and_not_misread(ranks, broadcast):
    with pytest.raises(RankError, match="compress_state_dict=False on both sides"):
        ranks(2, through_full_state_dict, UNSHARDED, SHARDED, broadcast)


def test_an_unsharded_runs_state_carries_over_uncompressed(ranks):
    carry = partial(through_full_state_dict, broadcast=True, compress_state_dict=False)
    assert ranks(2, carry, UNSHARDED, SHARDED) < 0.01


def into_an_optimizer_that_does_not_compress():
    options = StateDictOptions(full_state_dict=True)
    state = get_optimizer_state_dict(*build(sharded=True, steps=1), options=options)
    model, target = build(sharded=False, compress_state_dict=False)
    set_optimizer_state_dict(model, target, state, options=options)


def test_a_change_of_compression_is_refused_and_not_lost(ranks):
    with pytest.raises(RankError, match="both quantized and not"):
        ranks(2, into_an_optimizer_that_does_not_compress)


def through_flattened_state_dict():
    model, optimizer = build(sharded=True, steps=1)
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    state = get_optimizer_state_dict(model, optimizer, options=options)
    set_optimizer_state_dict(model, optimizer, state, options=options)


def test_a_flattened_state_dict_is_refused_and_not_lost(ranks):
    with pytest.raises(RankError, match=r"weights\.0.*exp_avg"):
        ranks(2, through_flattened_state_dict)


def load_full_tensors_into_shards():
    build(sharded=True)[1].load_state_dict(build(sharded=False, steps=1)[1].state_dict())


def test_full_tensors_are_not_taken_for_a_shard(ranks):
    with pytest.raises(RankError, match=r"shape \(13, 15\), and this rank holds"):
        ranks(2, load_full_tensors_into_shards)


def unsharded_keys_after_a_round_trip():
    _, optimizer = build(sharded=False, steps=1)
    before = first_moment(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    assert torch.equal(first_moment(optimizer), before)
    return sorted(key for key in optimizer.state_dict()["state"][0] if "exp_avg::" in key)


def test_unsharded_state_keeps_flashoptims_own_form(ranks):
    keys = ranks(1, unsharded_keys_after_a_round_trip)
    assert keys == ["exp_avg::quantized", "exp_avg::scales"]


def load_fixture(patched):
    stored = json.loads(FIXTURE.read_text())
    entry = {
        key: torch.tensor(values, dtype=getattr(torch, dtype))
        for key, (dtype, values) in stored["state"].items()
    }
    model = FixedGradientModel([(5, 15)], torch.bfloat16, seed=0)
    optimizer = flashoptim_on_cpu(model.parameters(), "FlashLion", patched)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: entry}})
    return distance(first_moment(optimizer), torch.tensor(stored["exp_avg"]))


def test_format_version_1_still_loads(ranks):
    assert ranks(1, load_fixture, True) < 0.01


def test_an_unpatched_optimizer_refuses_the_stored_form():
    with pytest.raises(RankError, match="exp_avg::scales"):
        run_ranks(1, partial(load_fixture, patched=False))  # new ranks, with the class unpatched
