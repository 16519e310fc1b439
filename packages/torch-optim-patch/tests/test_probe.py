"""What the dry run finds out about optimizers that have no adapter, on two real ranks."""

import random
import warnings

import numpy as np
import pytest
import torch

from torch_optim_patch import OptimizerStateError, patch
from torch_optim_patch._trial.training import FixedGradientModel, Trial, update_error

from . import custom_optimizers
from .trials import (
    ADAMW,
    SHAPES,
    custom_trial,
    error_message,
    trained,
    unsharded_and_sharded,
)

pytestmark = pytest.mark.on_ranks(2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Lamb", "ClipsRarely", "NormsWhenLarge", "NormalizedAdam"])
def test_an_optimizer_that_is_not_elementwise_is_refused(name):
    message = error_message(custom_trial(name).build, seed=0)
    assert "is not element-wise" in message
    assert "patch(optimizer, gather=True)" in message


def test_parameters_that_are_unfrozen_later_get_a_dry_run_then():
    model, _ = ADAMW.build(seed=0)
    optimizer = patch(custom_optimizers.Lamb(model.requires_grad_(False).parameters()))
    for p in model.requires_grad_().parameters():
        p.grad = torch.ones_like(p)
    assert "gather=True" in error_message(optimizer.step)


def test_a_dry_run_draws_none_of_the_programs_random_numbers():
    def generators():
        return random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()

    before = generators()
    custom_trial("Dithers").build(seed=0)
    assert generators() == before


@pytest.mark.slow
def test_a_norm_that_starts_after_the_dry_run_is_still_right():
    trial = custom_trial("NormsMuchLater")
    model = FixedGradientModel(trial.shapes, trial.dtype, seed=0)
    runs = [(model, custom_optimizers.NormsMuchLater(model.parameters())), trial.build(seed=0)]
    start, _ = (trial.train(*run, range(30)) for run in runs)
    assert update_error(start, *(trial.train(*run, range(3)) for run in runs)) < 1e-2


@pytest.mark.slow
def test_assigning_data_is_never_silently_ignored():
    with pytest.warns(RuntimeWarning, match="gathered tensors"):
        runs = unsharded_and_sharded("NoisyAssignsData")
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        runs += unsharded_and_sharded("Noisy")
    first, *others = (ADAMW.train(*run, range(3)) for run in runs)
    assert others == [first] * 3
    _, late = unsharded_and_sharded("AssignsDataMuchLater")
    assert "assigns to a tensor's data" in error_message(ADAMW.train, *late, range(15))


def test_state_is_predicted_after_a_step_has_changed_a_flag():
    _, optimizer = trained(custom_trial("SetsUpOnce"), steps=1)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert list(optimizer.state_dict()["state"][0]) == ["momentum"]


def test_a_deep_copy_is_not_taken_for_a_kernel_launch():
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        custom_trial("CopiesItsWeights").build(seed=0)


def test_a_dry_run_is_never_given_a_null_address():
    class TakesAddresses(custom_optimizers.Lion):
        def update(self, p, state, group):
            addresses.append(p.grad.mul(2).untyped_storage().data_ptr())
            super().update(p, state, group)

    addresses = []
    Trial(lambda params: patch(TakesAddresses(params)), SHAPES[:1]).build(seed=0)
    assert addresses
    assert all(addresses)


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_a_lack_of_host_memory_is_not_blamed_on_the_optimizer(allocate):
    class Greedy(custom_optimizers.Lion):
        def begin(self):
            allocate(1 << 60)

    with pytest.raises((MemoryError, RuntimeError)) as caught:
        Trial(lambda params: patch(Greedy(params)), SHAPES).build(seed=0)
    assert not isinstance(caught.value, OptimizerStateError)


def constant_loss():
    return 3.0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        pytest.param("UsesTheLoss", [constant_loss], id="loss from a closure"),
        pytest.param("UsesTheLoss", [None, 3.0], id="loss as an argument"),
        pytest.param("DecaysUnused", [], id="DecaysUnused"),
        pytest.param("Masked", [], id="Masked"),
    ],
)
def test_a_gathered_step_is_split_only_where_that_changes_nothing(name, arguments):
    def train(model, optimizer):
        for step in range(3):
            model(step).backward()
            model.weights[1].grad = None
            optimizer.step(*arguments)
            optimizer.zero_grad()
        return ADAMW.train(model, optimizer, range(0))

    unsharded, sharded = unsharded_and_sharded(name, gather=True)
    assert train(*sharded) == train(*unsharded)


@pytest.mark.slow
def test_gathering_takes_one_tensor_at_a_time_where_it_can():
    def watched(base):
        class Watched(base):
            def begin(self):
                held.append(sum(p.numel() > 0 for p in self.param_groups[0]["params"]))
                super().begin()

        held = []
        model, optimizer = Trial(lambda params: patch(Watched(params), gather=True), SHAPES).build(
            seed=0
        )
        held.clear()
        ADAMW.train(model, optimizer, range(1))
        return held

    assert watched(custom_optimizers.Lamb) == [1] * len(SHAPES)
    assert watched(custom_optimizers.ClipsRarely) == [len(SHAPES)]
