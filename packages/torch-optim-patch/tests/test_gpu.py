"""The 8-bit optimizers with bfloat16 parameters. On a GPU, each runs its real kernels."""

from functools import cache

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

from torch_optim_patch._trial.optimizers import OptimizerSpec
from torch_optim_patch._trial.ranks import run_ranks
from torch_optim_patch._trial.training import Trial, update_error

from .batch import Batch
from .gpu_ranks import run_gpu_ranks

# On two ranks these are uneven, off the block grid, and empty on one.
SHAPES = (33, 384), (101,), (1, 4096)
OPTIMIZERS = {
    "flashoptim": ("flashoptim:FlashAdamW", "::quantized"),
    "torchao": ("torchao.optim:AdamW8bit", "::dynamic8"),
    "bitsandbytes": ("bitsandbytes.optim:AdamW8bit", "::dynamic8"),
}

pytestmark = [pytest.mark.parametrize("library", OPTIMIZERS), pytest.mark.timeout(1800)]


def trial(library, device, patched=True):
    spec = OptimizerSpec(OPTIMIZERS[library][0], {"lr": 0.01}, patched, device=device)
    is_interpreted = (library, device) == ("flashoptim", "cpu")
    return Trial(spec, [(5, 50), (1, 40)] if is_interpreted else SHAPES, torch.bfloat16, device)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """By device and world sizes, the results of all three, each run in new processes."""

    def on(device, world_size, call):
        start = run_ranks if device == "cpu" else run_gpu_ranks
        return Batch(world_size, {it: call(it, trial(it, device)) for it in OPTIMIZERS}, start)

    @cache
    def stock(device):
        return on(device, 1, lambda it, _: [trial(it, device, patched=False).run_unsharded])

    @cache
    def saved(device, world_size):
        root = tmp_path_factory.mktemp("checkpoints")
        return root, on(device, world_size, lambda it, run: [run.train_and_save, root / it])

    @cache
    def resumed(device, saved_on, world_size):
        root, _ = saved(device, saved_on)
        return on(device, world_size, lambda it, run: [run.resume, root / it])

    return stock, saved, resumed


def on_gpus(*world_sizes):
    return pytest.param("cuda", *world_sizes, marks=pytest.mark.gpus(max(world_sizes)))


@pytest.mark.parametrize(("device", "world_size"), [("cpu", 1), on_gpus(1), on_gpus(2)])
def test_it_steps_as_unpatched_and_resumes_exactly(runs, library, device, world_size):
    stock, saved, resumed = runs
    root, results = saved(device, world_size)
    _, expected = results[library]
    assert update_error(*stock(device)[library], expected) <= 0.035
    keys = FileSystemReader(root / library).read_metadata().state_dict_metadata
    assert any(key.endswith(OPTIMIZERS[library][1]) for key in keys)
    assert resumed(device, world_size, world_size)[library] == expected


@pytest.mark.parametrize(
    ("device", "before", "after"), [("cpu", 1, 2), on_gpus(1, 2), on_gpus(2, 1)]
)
def test_it_reshards(runs, library, device, before, after):
    _, saved, resumed = runs
    start, expected = saved(device, before)[1][library]
    assert update_error(start, expected, resumed(device, before, after)[library]) <= 0.02
