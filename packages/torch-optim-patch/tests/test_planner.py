"""Checkpoints that `patch` did not write: saved on two ranks, and loaded with it on three."""

from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.tensor import DTensor

from torch_optim_patch import LoadPlanner
from torch_optim_patch._cli import inspect
from torch_optim_patch._trial.checkpoints import load
from torch_optim_patch._trial.optimizers import OptimizerSpec, flashoptim_on_cpu
from torch_optim_patch._trial.training import FixedGradientModel, Trial, update_error

from .trials import UsesOneLate, quick_only

UNEVEN, EVEN, LARGE = [(13, 50), (101,), (1, 64)], [(12, 15), (6, 64)], [(34, 256), (66, 130), (6,)]


def unpatched(name, **arguments):
    return OptimizerSpec(name, {"lr": 0.01, **arguments}, patched=False)


def patched(spec):
    return replace(spec, patched=True)


def with_nemos_patch(params):
    """Emulate NeMo's patch, which gives every tensor of the state the parameter's shape."""

    def wrap(state, param):
        for key, value in state.items():
            if value.ndim:
                placement = param.device_mesh, param.placements
                state[key] = DTensor.from_local(
                    value, *placement, shape=param.shape, stride=param.stride()
                )

    optimizer = FLASH(params)
    optimizer._wrap_state_as_dtensor = wrap
    return optimizer


def with_our_class_patch(params):
    from torch_optim_patch import patch_flashoptim_uneven_shard_support

    optimizer = flashoptim_on_cpu(params, patched=False)
    optimizer.__class__ = type("Patched", (type(optimizer),), {})
    patch_flashoptim_uneven_shard_support(optimizer)
    return optimizer


class Unsharded(Trial):
    def build(self, seed):
        model = FixedGradientModel(self.shapes, self.dtype, seed)
        model.weights[-1].data.zero_()  # for which Prodigy keeps a 0-D `p0`
        return model, self.make_optimizer(list(model.parameters()))


ADAMW, FLASH = unpatched("torch.optim:AdamW"), unpatched("flashoptim:FlashAdamW")
UNCOMPRESSED = unpatched("flashoptim:FlashAdamW", compress_state_dict=False)
BNB, BNB8 = unpatched("bitsandbytes.optim:AdamW"), unpatched("bitsandbytes.optim:AdamW8bit")
AO, PRODIGY = unpatched("torchao.optim:AdamW8bit"), unpatched("prodigyopt:Prodigy", lr=1.0, d0=1e-3)
FREE, FACTOR = unpatched("schedulefree:AdamWScheduleFree"), unpatched("torch.optim:Adafactor")
BF16 = torch.bfloat16

# What saves, what loads, whether that needs the planner, and the largest error.
CASES = {
    "AdamW": (Trial(ADAMW, UNEVEN), ADAMW, False, 0),
    "schedulefree": (Trial(FREE, UNEVEN), FREE, False, 0),
    "Adafactor": (Unsharded(FACTOR, UNEVEN), FACTOR, False, 0),
    "32-bit bitsandbytes": (Unsharded(BNB, UNEVEN), BNB, False, 1e-4),
    "uncompressed flashoptim": (Trial(UNCOMPRESSED, EVEN, BF16), UNCOMPRESSED, False, 0.02),
    "the class patch": (Trial(with_our_class_patch, UNEVEN, BF16), FLASH, False, 0.02),
    "a never-used parameter": (UsesOneLate(ADAMW, UNEVEN), ADAMW, True, 0),
    "Prodigy": (Unsharded(PRODIGY, UNEVEN), PRODIGY, False, 1e-4),
    "into compressed": (Trial(UNCOMPRESSED, EVEN, BF16), FLASH, True, 0.02),
    "into uncompressed": (Trial(FLASH, EVEN, BF16), UNCOMPRESSED, True, 0.02),
    "32 bits into 8": (Unsharded(BNB, LARGE), BNB8, True, 0.035),
    "native bitsandbytes": (Unsharded(BNB8, LARGE), BNB8, True, 0.02),
    "native torchao": (Trial(AO, LARGE), AO, True, 0.02),
    "native flashoptim": (Trial(FLASH, EVEN, BF16), FLASH, True, 0.02),
    "into gathered": (Trial(FLASH, EVEN, BF16), replace(FLASH, gather=True), True, 0.02),
    "unsharded flashoptim": (Unsharded(FLASH, UNEVEN, BF16), FLASH, True, 0.02),
    "NeMo, even": (Trial(with_nemos_patch, EVEN, BF16), FLASH, True, 0.02),
    "NeMo, uneven": (Trial(with_nemos_patch, UNEVEN, BF16), FLASH, True, 0.02),
}


def resume(folder, source, spec, needs_planner):
    kind = UsesOneLate if isinstance(source, UsesOneLate) else Trial
    trial = kind(patched(spec), source.shapes, source.dtype)
    if not needs_planner:
        return trial.resume(folder)
    with pytest.raises(CheckpointException, match=r"weights\.\d"):
        trial.resume(folder)
    model, optimizer = trial.build(seed=1)
    load(model, optimizer, folder, planner=LoadPlanner(optimizer))
    if spec.gather:  # the weights would not show what a rank has wrong outside its own shard
        moments = [state["exp_avg"].materialize().tolist() for state in optimizer.state.values()]
        dist.all_gather_object(by_rank := [None] * dist.get_world_size(), moments)
        assert all(other == moments for other in by_rank)
    return trial.finish(model, optimizer)


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    """Return a function that saves a case's checkpoint, once for each trial that saves."""

    @cache
    def save_trial(index):
        folder = tmp_path_factory.mktemp("checkpoint")
        return folder, *ranks(2, trials[index].train_and_save, folder)

    trials = [case[0] for case in CASES.values()]
    return lambda name: save_trial(trials.index(CASES[name][0]))


@pytest.mark.parametrize("name", quick_only(["a never-used parameter"], list(CASES)))
def test_it_loads(saved, other_ranks, name):
    source, spec, needs_planner, limit = CASES[name]
    folder, start, expected = saved(name)
    resumed = other_ranks(3, resume, folder, source, spec, needs_planner)
    assert update_error(start, expected, resumed) <= limit


@pytest.mark.slow
@pytest.mark.parametrize("name", ["NeMo, uneven", "native flashoptim"])
def test_on_the_same_shards_it_is_exact(saved, other_ranks, name):
    source, spec, needs_planner, _ = CASES[name]
    folder, _, expected = saved(name)
    assert other_ranks(2, resume, folder, source, spec, needs_planner) == expected


@pytest.mark.on_ranks(2)
def test_the_planner_reads_a_flattened_checkpoint(tmp_path):
    _, expected = UsesOneLate(ADAMW, UNEVEN).train_and_save(tmp_path, "flattened")
    model, optimizer = (trial := UsesOneLate(patched(ADAMW), UNEVEN)).build(seed=1)
    load(model, optimizer, tmp_path, "flattened", LoadPlanner(optimizer))
    assert trial.finish(model, optimizer) == expected


@pytest.mark.on_ranks(2)
def test_the_planner_refuses_a_parameter_that_the_optimizer_lacks(tmp_path):
    Trial(patched(ADAMW), UNEVEN).train_and_save(tmp_path)
    model, optimizer = Trial(patched(ADAMW), UNEVEN[:2]).build(seed=0)
    with pytest.raises(CheckpointException, match=r"'weights\.2': only one of"):
        load(model, optimizer, tmp_path, planner=LoadPlanner(optimizer))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"), [("NeMo, even", "NeMo's patch"), ("native flashoptim", "unpatched")]
)
def test_inspect_says_that_it_needs_the_planner(saved, name, words):
    folder, *_ = saved(name)
    (finding,) = inspect.run(folder)["findings"]
    assert words in finding
    assert "LoadPlanner" in finding
