"""NeMo's entry point, with real flashoptim on real ranks, through torch's stock calls."""

from contextlib import closing
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from torch_optim_patch._trial.launch import RankError
from torch_optim_patch._trial.optimizers import flashoptim_on_cpu
from torch_optim_patch._trial.ranks import run_ranks
from torch_optim_patch._trial.training import FixedGradientModel, Trial, update_error

from .meshes import OnTwoByTwo, train_without_backward
from .rank_pool import RankPool

# Off the block grid; one element a rank; empty shards.
UNEVEN = [(13, 50), (12, 15), (101,), (2,), (1, 64)]
UNQUANTIZED = {"quantize": False, "master_weight_bits": None}


pytestmark = pytest.mark.slow


# NeMo's entry point patches flashoptim's classes, so these tests have pools of their own.
@pytest.fixture(scope="module")
def ranks():
    with closing(RankPool()) as pool:
        yield pool


@pytest.fixture(scope="module")
def other_ranks():
    with closing(RankPool()) as pool:
        yield pool


def flash(**options):
    return partial(flashoptim_on_cpu, **options)


@pytest.fixture
def resume_errors(ranks, other_ranks, tmp_path):
    """Return a function that saves a trial, and measures a resume at each of some world sizes."""

    def measure(trial, save_on, resume_on):
        start, expected = ranks(save_on, trial.train_and_save, tmp_path)
        resumed = [other_ranks(size, trial.resume, tmp_path) for size in resume_on]
        return [update_error(start, expected, weights) for weights in resumed]

    return measure


def unsharded_run(trial):
    model = FixedGradientModel(trial.shapes, trial.dtype, seed=0)
    return trial.train(model, trial.make_optimizer(model.parameters()), range(5))


@pytest.mark.parametrize(("save_on", "resume_on"), [(2, 3), (3, 2)])
def test_unquantized_state_gives_the_unsharded_run(
    ranks, other_ranks, tmp_path, save_on, resume_on
):
    trial = Trial(flash(**UNQUANTIZED), UNEVEN)
    ranks(save_on, trial.train_and_save, tmp_path)
    assert other_ranks(resume_on, trial.resume, tmp_path) == other_ranks(1, unsharded_run, trial)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.bfloat16),
        ({"master_weight_bits": 32}, torch.float16),
        ({"master_weight_bits": None}, torch.float32),
        ({"name": "FlashSGD", "momentum": 0.9}, torch.bfloat16),
    ],
    ids=["defaults", "float16", "float32", "sgd"],
)
def test_quantized_state_resumes_exactly_and_reshards_closely(resume_errors, options, dtype):
    same, other = resume_errors(Trial(flash(**options), UNEVEN, dtype), save_on=2, resume_on=[2, 3])
    assert same == 0
    assert other <= 0.02


def test_a_reshard_on_the_block_grid_is_exact(resume_errors):
    trial = Trial(flash(name="FlashLion"), [(7, 64), (6, 32), (1, 96)], torch.bfloat16)
    assert resume_errors(trial, save_on=3, resume_on=[2, 1]) == [0, 0]


def test_scales_that_outgrow_their_ranks_piece_are_packed(resume_errors):
    trial = Trial(flash(name="FlashLion"), [(1, 60_000)], torch.bfloat16)
    assert resume_errors(trial, save_on=4, resume_on=[2]) == [0]


def with_an_unquantized_group(params):
    return flashoptim_on_cpu([{"params": params[:1], "quantize": False}, {"params": params[1:]}])


def test_a_group_that_opts_out_of_quantization_resumes_exactly(resume_errors):
    trial = Trial(with_an_unquantized_group, UNEVEN[:2], torch.bfloat16)
    assert resume_errors(trial, save_on=2, resume_on=[2]) == [0]


class MixedDtypes(Trial):
    def build(self, seed):
        model = nn.ParameterList()
        mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        weights = FixedGradientModel(self.shapes, torch.float32, seed).weights
        for weight, dtype in zip(weights, [torch.bfloat16, torch.float32], strict=True):
            model.append(distribute_tensor(weight.detach().to(dtype), mesh, [Shard(0)]))
        return model, self.make_optimizer(list(model.parameters()))

    def train(self, model, optimizer, steps):
        return train_without_backward(self, model, optimizer, steps)


def test_uncompressed_state_of_mixed_dtypes_is_not_corrupted(resume_errors):
    trial = MixedDtypes(flash(compress_state_dict=False), UNEVEN[:2])
    assert max(resume_errors(trial, save_on=2, resume_on=[3])) <= 0.02


def test_without_the_patch_uneven_shards_cannot_be_saved(tmp_path):
    trial = Trial(flash(patched=False, **UNQUANTIZED), UNEVEN)
    with pytest.raises(RankError, match="evenly-sharded"):
        run_ranks(2, trial.train_and_save, tmp_path)  # new ranks, whose class is not yet patched


@pytest.mark.parametrize("tp_dim", [None, 0, 1], ids=["hsdp", "rows", "columns"])
def test_two_dimensional_meshes(ranks, other_ranks, tmp_path, tp_dim):
    arguments = flash(), [(12, 30), (20, 14)], torch.bfloat16
    trial = OnTwoByTwo(*arguments, tp_dim=tp_dim)
    start, expected = ranks(4, trial.train_and_save, tmp_path)
    assert other_ranks(4, trial.resume, tmp_path) == expected
    assert update_error(start, expected, other_ranks(3, Trial(*arguments).resume, tmp_path)) <= 0.02
