"""A dry run on a GPU launches nothing on fake memory, takes little memory, and leaves no trace."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import triton
import triton.language as tl
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from torch_optim_patch import LoadPlanner, patch
from torch_optim_patch._trial.optimizers import OptimizerSpec
from torch_optim_patch._trial.training import Trial, update_error

from .custom_optimizers import CustomOptimizer, Lion
from .gpu_ranks import give_gradients, peak_bytes
from .trials import error_message

pytestmark = [pytest.mark.gpus(2), pytest.mark.on_ranks(2), pytest.mark.slow]

LARGE = 2048, 1024
LARGE_BYTES = 4 * torch.Size(LARGE).numel()


@pytest.fixture(autouse=True)
def no_launch_has_failed(gpu_ranks):
    """A fault ends a real GPU's context, even if it is caught. The simulated driver lists them."""
    yield
    gpu_ranks(2, check_launches)


def check_launches():
    from toolkit_testing.simulated_gpu.triton_driver import launches

    torch.cuda.synchronize()
    assert not [launch for launch in launches if launch.fault]


@triton.jit
def _momentum_step(param, grad, momentum, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    average = tl.load(momentum + at, inside) * 0.5 + tl.load(grad + at, inside)
    tl.store(momentum + at, average, inside)
    tl.store(param + at, tl.load(param + at, inside) - average / 64, inside)


class OwnKernel(CustomOptimizer):
    def update(self, p, state, group):
        if not state:
            state["momentum"] = torch.zeros_like(p)
        grid = (triton.cdiv(p.numel(), 1024),)
        _momentum_step[grid](p, p.grad, state["momentum"], p.numel(), 1024)


class OwnKernelWhenLarge(OwnKernel):
    def update(self, p, state, group):
        if p.numel() > 1000:
            super().update(p, state, group)
        else:
            CustomOptimizer.update(self, p, state, group)


class NeedsAGpu(Lion):
    """As a fused kernel does, it refuses meta tensors."""

    def update(self, p, state, group):
        assert p.is_cuda
        super().update(p, state, group)


class Factored(NeedsAGpu):
    def direction(self, p, state, group):
        state["rows"] = state.get("rows", 0) + p.grad.square().mean(dim=1, keepdim=True)
        state["columns"] = state.get("columns", 0) + p.grad.square().mean(dim=0)
        state["table"] = torch.ones(256, device=p.device)
        return p.grad / (state["rows"] * state["columns"]).sqrt()


class DrawsOnEveryGpu(Lion):
    def begin(self):
        for device in range(2):
            torch.rand(1, device=f"cuda:{device}")


def trial_of(cls, shapes=((7, 13), (1, 8)), **options):
    name = cls if isinstance(cls, str) else f"{__name__}:{cls.__name__}"
    return Trial(OptimizerSpec(name, {"lr": 0.01}, **options), shapes, device="cuda")


def sharded_params(shape):
    model, _ = Trial(list, [shape], device="cuda").build(seed=0)
    return list(model.parameters())


@pytest.mark.parametrize("gather", [False, True])
@pytest.mark.parametrize("cls", [OwnKernel, "optimi:AdamW"])
def test_an_optimizer_with_its_own_kernel_steps_and_resumes(tmp_path, cls, gather):
    trial = trial_of(cls, gather=gather)
    _, weights = trial.train_and_save(tmp_path)
    assert update_error(*trial_of(cls, patched=False).run_unsharded(), weights) == 0
    assert trial.resume(tmp_path) == weights


def test_a_kernel_that_the_dry_run_misses_is_never_launched_on_dtensors():
    _, optimizer = trial_of(OwnKernelWhenLarge, [(64, 64)]).build(seed=0)
    give_gradients(optimizer)
    assert "gather=True" in error_message(optimizer.step)


def test_a_dry_run_launches_on_the_models_gpu():
    params = sharded_params((7, 13))
    with torch.cuda.device(1 - dist.get_rank()):
        assert list(patch(OwnKernel(params)).state_dict()["state"][0]) == ["momentum"]


@pytest.mark.parametrize(("cls", "gather"), [(NeedsAGpu, False), (Factored, True)])
def test_a_dry_run_allocates_no_unsharded_tensor(cls, gather):
    optimizer = cls(sharded_params(LARGE))
    assert peak_bytes(partial(patch, optimizer, gather=gather)) < LARGE_BYTES / 4
    assert peak_bytes(optimizer.state_dict) < LARGE_BYTES  # its blank is a shard


def test_state_that_is_predicted_from_a_small_tensor_has_the_real_shapes(tmp_path):
    trial = trial_of(Factored, [(301, 256)], gather=True)
    _, weights = trial.train_and_save(tmp_path)
    assert trial.resume(tmp_path) == weights


def test_the_planner_reads_unexpected_state_on_the_host(tmp_path):
    model, optimizer = trial_of(Lion, [(8, 8)]).build(seed=0)
    state = get_optimizer_state_dict(model, optimizer)
    state["state"]["weights.0"]["history"] = torch.ones(LARGE)
    dcp.save(state, checkpoint_id=tmp_path)
    state = get_optimizer_state_dict(model, optimizer)
    with torch.device("cuda"):
        dcp.load(state, checkpoint_id=tmp_path, planner=LoadPlanner(optimizer))
    assert state["state"]["weights.0"]["history"].is_cpu


def run_out_of_memory():
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        torch.empty(1 << 30, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


STAGES = {
    "small tensors": (False, lambda p: p.numel() < 50 and type(p.data) is torch.Tensor),
    "the schema": (False, lambda p: p.numel() > 50),
    "DTensors": (False, lambda p: hasattr(p, "to_local")),
    "separate steps": (True, lambda p: p.numel() < 50),
}


@pytest.mark.parametrize("stage", STAGES)
def test_a_lack_of_memory_is_raised_and_not_remembered(stage):
    class RunsOutOnce(NeedsAGpu):
        def update(self, p, state, group):
            if pending and p.is_cuda and is_at_stage(p):
                pending.pop()()
            super().update(p, state, group)

    (gather, is_at_stage), pending = STAGES[stage], [run_out_of_memory]
    (param,) = sharded_params((7, 13))
    optimizer = patch(RunsOutOnce([param.requires_grad_(False)]), gather=gather)
    param.requires_grad_()  # so that the dry run is in a step, which can be repeated
    give_gradients(optimizer)
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    optimizer.step()
    assert list(optimizer.state_dict()["state"][0]) == ["momentum"]


def test_a_dry_run_draws_from_no_gpus_generator():
    def states():
        return [torch.cuda.get_rng_state(device).tolist() for device in range(2)]

    before = states()
    trial_of(DrawsOnEveryGpu).build(seed=0)
    assert states() == before
