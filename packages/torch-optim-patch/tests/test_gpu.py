"""The 8-bit optimizers with bfloat16 parameters. On a GPU, each runs its real kernels."""

from functools import cache

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

from toolkit_testing import simulated_gpu
from torch_optim_patch._trial.optimizers import OptimizerSpec
from torch_optim_patch._trial.training import Trial, update_error

# On two ranks these are uneven, off the block grid, and empty on one.
SHAPES = (33, 384), (101,), (1, 4096)
OPTIMIZERS = {
    "flashoptim": ("flashoptim:FlashAdamW", "::quantized"),
    "torchao": ("torchao.optim:AdamW8bit", "::dynamic8"),
    "bitsandbytes": ("bitsandbytes.optim:AdamW8bit", "::dynamic8"),
}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("library", OPTIMIZERS),
    pytest.mark.timeout(1800),
]


def trial(library, device, patched=True):
    spec = OptimizerSpec(OPTIMIZERS[library][0], {"lr": 0.01}, patched=patched, device=device)
    is_interpreted = library == "flashoptim" and (device == "cpu" or simulated_gpu.is_enabled())
    return Trial(spec, [(5, 50), (1, 40)] if is_interpreted else SHAPES, torch.bfloat16, device)


@pytest.fixture(scope="module")
def saved(ranks, gpu_ranks, tmp_path_factory):
    """Return a function that trains and saves, once for each library, device and world size."""

    @cache
    def train_and_save(library, device, world_size):
        folder = tmp_path_factory.mktemp("checkpoint")
        run = ranks if device == "cpu" else gpu_ranks
        return folder, *run(world_size, trial(library, device).train_and_save, folder)

    return train_and_save


def on_gpus(*world_sizes):
    return pytest.param("cuda", *world_sizes, marks=pytest.mark.gpus(max(world_sizes)))


@pytest.mark.parametrize(("device", "world_size"), [("cpu", 1), on_gpus(1), on_gpus(2)])
def test_it_steps_as_unpatched_and_resumes_exactly(
    saved, other_ranks, gpu_ranks, library, device, world_size
):
    run = other_ranks if device == "cpu" else gpu_ranks
    folder, _, expected = saved(library, device, world_size)
    unpatched = run(1, trial(library, device, patched=False).run_unsharded)
    assert update_error(*unpatched, expected) <= 0.035
    keys = FileSystemReader(folder).read_metadata().state_dict_metadata
    assert any(key.endswith(OPTIMIZERS[library][1]) for key in keys)
    assert run(world_size, trial(library, device).resume, folder) == expected


@pytest.mark.parametrize(
    ("device", "before", "after"), [("cpu", 1, 2), on_gpus(1, 2), on_gpus(2, 1)]
)
def test_it_reshards(saved, other_ranks, gpu_ranks, library, device, before, after):
    run = other_ranks if device == "cpu" else gpu_ranks
    folder, start, expected = saved(library, device, before)
    assert update_error(start, expected, run(after, trial(library, device).resume, folder)) <= 0.02
