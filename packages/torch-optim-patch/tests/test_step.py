"""Steps on stand-ins for the parameters, and steps with closures, on two real ranks."""

from pkgutil import resolve_name

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial

from torch_optim_patch import patch
from torch_optim_patch._sharding.shard import local_tensor
from torch_optim_patch._trial.optimizers import OptimizerSpec
from torch_optim_patch._trial.training import FixedGradientModel, Trial, gradient

from . import custom_optimizers
from .trials import (
    ADAMW,
    SHAPES,
    SPECS,
    error_message,
    for_each_optimizer,
    trained,
    uninterrupted,
)

pytestmark = pytest.mark.on_ranks(2)


@for_each_optimizer
def test_a_closure_makes_the_gradients(trial):
    def closure():
        model(step).backward()
        return step  # in place of the loss

    model, optimizer = trained(trial, steps=0)
    for step in range(5):
        assert optimizer.step(closure) == step
        optimizer.zero_grad()
    assert trial.train(model, optimizer, range(0)) == uninterrupted(trial)


def local_elements(optimizer):
    values = [value for state in optimizer.state.values() for value in state.values()]
    return sum(local_tensor(value).numel() for value in values if torch.is_tensor(value))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "torch.optim:Adafactor",
        "torch.optim:Muon",
        "prodigyopt:Prodigy",
        "tests.custom_optimizers:PlainState",
    ],
)
def test_large_state_stays_sharded(name):
    # For a matrix, Adafactor keeps only small row and column vectors, which are replicated.
    shape = (1001,) if name == "torch.optim:Adafactor" else (101, 16)
    trial = Trial(OptimizerSpec(name), [shape])
    model = FixedGradientModel(trial.shapes, trial.dtype, seed=0)
    unsharded = trial.make_optimizer(model.parameters())
    trial.train(model, unsharded, range(1))
    assert local_elements(trained(trial)[1]) < 0.52 * local_elements(unsharded)


def test_bitsandbytes_lamb_is_refused_before_a_weight_changes():
    model, optimizer = Trial(OptimizerSpec("bitsandbytes.optim:LAMB"), SHAPES).build(seed=0)
    before = ADAMW.train(model, optimizer, range(0))
    assert "patch(optimizer, gather=True)" in error_message(ADAMW.train, model, optimizer, range(1))
    assert ADAMW.train(model, optimizer, range(0)) == before


def test_a_pending_backward_pass_notices_a_step_on_stand_ins():
    model, optimizer = Trial(SPECS["bitsandbytes"], SHAPES).build(seed=0)
    weight = next(model.parameters())
    weight.grad, loss = torch.ones_like(weight), (weight * weight).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.slow
def test_lbfgs_evaluates_its_closure_on_the_real_model():
    def minimize(model, optimizer):
        def closure():
            optimizer.zero_grad()
            for p in optimizer.param_groups[0]["params"]:
                p.grad = p.detach() ** 3 + p.detach() - 1
            return torch.rand(()) * 0 + next(losses)

        losses = iter(range(100, 0, -1))
        optimizer.step(closure)
        optimizer.step(closure)
        return trial.train(model, optimizer, range(0))

    trial = Trial(OptimizerSpec("torch.optim:LBFGS", {"max_iter": 3}, gather=True), SHAPES)
    model = FixedGradientModel(trial.shapes, trial.dtype, seed=0)
    expected = minimize(model, torch.optim.LBFGS(model.parameters(), max_iter=3))
    assert minimize(*trial.build(seed=0)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("base", ["tests.custom_optimizers:Lamb", "bitsandbytes.optim:AdamW8bit"])
def test_a_closure_is_evaluated_where_the_optimizer_has_put_the_weights(base):
    def minimize(model, optimizer):
        def closure():
            calls.append(None)
            for p in model.parameters():
                p.grad = p.detach() - 0.04

        calls = []
        optimizer.step(closure)
        optimizer.step(closure)
        return len(calls), ADAMW.train(model, optimizer, range(0))

    cls = type("Sharp", (custom_optimizers.LooksUphill, resolve_name(base)), {})
    model = FixedGradientModel(SHAPES, torch.float32, seed=0)
    trial = Trial(lambda params: patch(cls(params), gather=True), SHAPES)
    assert minimize(*trial.build(seed=0)) == minimize(model, cls(model.parameters()))


@pytest.mark.slow
@pytest.mark.parametrize(
    "trial",
    [
        Trial(SPECS["bitsandbytes"], SHAPES),
        Trial(OptimizerSpec("flashoptim:FlashAdamW", {"master_weight_bits": None}), [(7, 13)]),
    ],
    ids=["bitsandbytes", "flashoptim"],
)
def test_a_partial_gradient_is_summed_before_a_local_step(trial):
    model, optimizer = trial.build(seed=0)
    for step in range(5):
        for p in model.parameters():
            term = gradient(p.shape, step) * (3 if dist.get_rank() else -2)
            p.grad = DTensor.from_local(term, p.device_mesh, [Partial()])
        optimizer.step()
    assert trial.train(model, optimizer, range(0)) == uninterrupted(trial)


def test_bitsandbytes_overrides_still_find_their_parameter():
    from bitsandbytes.optim import GlobalOptimManager

    model, optimizer = Trial(SPECS["bitsandbytes"], [(32, 256)] * 2).build(seed=0)
    first, second = model.parameters()
    GlobalOptimManager.get_instance().override_config(second, "optim_bits", 32)
    ADAMW.train(model, optimizer, range(1))
    GlobalOptimManager.get_instance().initialize()
    dtypes = [optimizer.state[param]["state1"].dtype for param in (first, second)]
    assert dtypes == [torch.uint8, torch.float32]
