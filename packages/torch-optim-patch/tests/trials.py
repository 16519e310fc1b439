"""Small trials, and helpers that several test modules share."""

import pytest
import torch

from torch_optim_patch import OptimizerStateError
from torch_optim_patch._trial.optimizers import OptimizerSpec
from torch_optim_patch._trial.training import FixedGradientModel, Trial

SHAPES = [(21, 256), (7, 13), (5,), (1, 8)]
SPECS = {
    "adamw": OptimizerSpec("torch.optim:AdamW", {"lr": 0.01}),
    "dampened": OptimizerSpec("torch.optim:SGD", {"lr": 0.01, "momentum": 0.9, "dampening": 0.5}),
    "schedulefree": OptimizerSpec("schedulefree:AdamWScheduleFree", {"lr": 0.01}),
    "bitsandbytes": OptimizerSpec("bitsandbytes.optim:AdamW8bit", {"lr": 0.01}),
    "prodigy": OptimizerSpec("prodigyopt:Prodigy", {"d0": 1e-3}),
    "counters": OptimizerSpec("tests.custom_optimizers:CountsEverywhere"),
}
ADAMW = Trial(SPECS["adamw"], SHAPES)

_uninterrupted = {}


def quick_only(quick, values):
    """Return `values`, a list or a dictionary by id, as parameters. All but `quick` are slow."""
    by_id = values if isinstance(values, dict) else {value: value for value in values}
    assert set(quick) <= by_id.keys()
    return [
        pytest.param(value, id=name, marks=[] if name in quick else pytest.mark.slow)
        for name, value in by_id.items()
    ]


for_each_optimizer = pytest.mark.parametrize(
    "trial", quick_only(["adamw"], {name: Trial(spec, SHAPES) for name, spec in SPECS.items()})
)
for_each_form = pytest.mark.parametrize("form", ["sharded", "flattened", "full"])


class UsesOneLate(Trial):
    """A trial whose first parameter has no gradient until after the save."""

    def train(self, model, optimizer, steps):
        def drop_gradient(*_):
            optimizer.param_groups[0]["params"][0].grad = None

        with optimizer.register_step_pre_hook(drop_gradient):
            super().train(model, optimizer, range(steps.start, min(steps.stop, 4)))
        return super().train(model, optimizer, range(max(steps.start, 4), steps.stop))


def error_message(call, *arguments, **options):
    """Return the message of the OptimizerStateError that the call must raise."""
    with pytest.raises(OptimizerStateError) as caught:
        call(*arguments, **options)
    return str(caught.value)


def trained(trial, steps=3):
    model, optimizer = trial.build(seed=0)
    trial.train(model, optimizer, range(steps))
    return model, optimizer


def uninterrupted(trial):
    """Return `trial.run()`, which a rank computes once for all tests that compare with it."""
    key = repr(trial)
    if key not in _uninterrupted:
        _uninterrupted[key] = trial.run()
    return _uninterrupted[key]


def custom_trial(name, **options):
    return Trial(OptimizerSpec(f"tests.custom_optimizers:{name}", **options), SHAPES)


def unsharded_and_sharded(name, **options):
    """Return two pairs of model and custom optimizer: unpatched and unsharded, then patched."""
    model = FixedGradientModel(SHAPES, torch.float32, seed=0)
    unpatched = custom_trial(name, patched=False).make_optimizer(model.parameters())
    return (model, unpatched), custom_trial(name, **options).build(seed=0)
