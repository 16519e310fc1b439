"""Steps under `torch.compile`, which the other tests turn off."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torch_optim_patch._trial.optimizers import OptimizerSpec
from torch_optim_patch._trial.ranks import run_ranks
from torch_optim_patch._trial.training import Trial, update_error

SETTINGS = {
    "TORCHDYNAMO_DISABLE": "0",
    # Inductor would start processes that import torch, as workers and to probe the CPU.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TORCHINDUCTOR_VEC_ISA_OK": "0",
}


def with_a_compiled_step(params):
    optimizer = OptimizerSpec("torch.optim:AdamW")(params)
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    return optimizer


def resume_errors(trial, folder):
    _, expected = trial.train_and_save(folder)
    return update_error(*trial.run_unsharded(), expected), trial.resume(folder) == expected


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_compiled_steps_resume(tmp_path):
    # In a new program, since the ranks' parent reads these settings when it starts.
    program = [sys.executable, "-m", "tests.test_compiled", str(tmp_path)]
    assert subprocess.run(program, check=False, env=os.environ | SETTINGS).returncode == 0


if __name__ == "__main__":
    torchao = Trial(OptimizerSpec("torchao.optim:AdamW8bit"), [(2, 2176)])  # both shards are padded
    trials = [(torchao, 0.035)]
    if torch.__version__ >= "2.8":  # 2.7 cannot compile even an unpatched step on these DTensors
        trials.append((Trial(with_a_compiled_step, [(5, 7)]), 1e-4))
    for trial, limit in trials:
        step, is_exact = run_ranks(2, resume_errors, trial, Path(sys.argv[1]))
        assert step <= limit
        assert is_exact
