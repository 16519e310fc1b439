"""Steps under `torch.compile`, which the other tests turn off."""

import os

import pytest
import torch

from torch_optim_patch._trial.optimizers import OptimizerSpec
from torch_optim_patch._trial.ranks import run_ranks
from torch_optim_patch._trial.training import Trial, update_error

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def with_a_compiled_step(params):
    optimizer = OptimizerSpec("torch.optim:AdamW")(params)
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    return optimizer


def step_and_resume(trial, folder):
    """Return the steps' error, and whether a resume is exact. Compilation stays on afterwards."""
    from torch._dynamo.utils import counters
    from torch._inductor import config

    reference = trial.run_unsharded()
    os.environ["TORCHDYNAMO_DISABLE"] = "0"
    # Inductor would start processes that import torch, as workers and to probe the CPU.
    config.compile_threads, config.cpp.vec_isa_ok = 1, False
    _, expected = trial.train_and_save(folder)
    assert counters["stats"]["unique_graphs"] > 0
    return update_error(*reference, expected), trial.resume(folder) == expected


def test_torchaos_compiled_kernels_step_and_resume(tmp_path):
    trial = Trial(OptimizerSpec("torchao.optim:AdamW8bit"), [(2, 2176)])  # both shards are padded
    error, is_exact = run_ranks(2, step_and_resume, trial, tmp_path)
    assert error <= 0.035
    assert is_exact


@pytest.mark.skipif(
    torch.__version__ < "2.8", reason="it cannot compile even an unpatched step on these DTensors"
)
def test_a_compiled_step_resumes(tmp_path):
    error, is_exact = run_ranks(2, step_and_resume, Trial(with_a_compiled_step, [(5, 7)]), tmp_path)
    assert error <= 1e-4
    assert is_exact
