"""What `patch` accepts, and what it leaves unchanged, on two real ranks."""

import copy
import pickle
import warnings

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from torch_optim_patch import OptimizerStateError, patch
from torch_optim_patch._sharding.shard import full_tensor
from torch_optim_patch._trial.checkpoints import save
from torch_optim_patch._trial.optimizers import OptimizerSpec
from torch_optim_patch._trial.training import FixedGradientModel, Trial, update_error

from . import custom_optimizers
from .trials import (
    ADAMW,
    SHAPES,
    SPECS,
    custom_trial,
    error_message,
    for_each_form,
    trained,
    uninterrupted,
)

pytestmark = pytest.mark.on_ranks(2)


def scheduled(name, early, patched=True):
    trial = Trial(OptimizerSpec(name, {"lr": 0.01}, patched=False), SHAPES[:2])
    model = (
        trial.build(seed=0)[0] if patched else FixedGradientModel(trial.shapes, trial.dtype, seed=0)
    )
    optimizer, seen = trial.make_optimizer(list(model.parameters())), []
    if patched and not early:
        patch(optimizer)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 3)
    if patched:
        assert patch(optimizer) is optimizer
    params = optimizer.param_groups[0]["params"]
    first = params[0]
    optimizer.register_step_post_hook(lambda *_: seen.append(params[0]))
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lr_scheduler")
        for step in range(5):
            scaler.scale(model(step) * (float("inf") if step == 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
    assert optimizer.param_groups[0]["params"] is params
    assert [param is first for param in seen] == [True] * 4
    return trial.train(model, optimizer, range(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["torch.optim:AdamW", "torch.optim:Adafactor", "bitsandbytes.optim:AdamW"]
)
def test_schedulers_hooks_and_the_gradient_scaler(name):
    expected = scheduled(name, early=False, patched=False)
    assert scheduled(name, early=True) == scheduled(name, early=False) == expected


def test_only_that_optimizer_changes():
    before = dict(vars(torch.optim.Adafactor)) | {"step": None}
    optimizer = trained(Trial(OptimizerSpec("torch.optim:Adafactor"), SHAPES))[1]
    step = optimizer.step
    assert patch(optimizer).step is step
    assert type(optimizer) is torch.optim.Adafactor
    assert dict(vars(torch.optim.Adafactor)) | {"step": None} == before
    assert copy.deepcopy(optimizer.state).default_factory is dict
    assert len(pickle.loads(pickle.dumps(optimizer)).state) == len(SHAPES)
    assert "before the optimizer's first step" in error_message(patch, optimizer, gather=True)


@pytest.mark.slow
@for_each_form
@pytest.mark.parametrize(("name", "gather"), [("Wrapper", False), ("CenteringWrapper", True)])
def test_a_patched_wrapper_steps_and_resumes(tmp_path, name, gather, form):
    trial = custom_trial(name, gather=gather)
    _, expected = custom_trial(name, patched=False).run_unsharded()
    assert trial.train_and_save(tmp_path, form)[1] == trial.resume(tmp_path, form) == expected


@pytest.mark.slow
def test_a_wrapper_and_its_optimizer_may_both_be_patched():
    def twice(params):
        return patch(
            custom_optimizers.Wrapper(params, inner=lambda params, lr: SPECS["adamw"](params))
        )

    assert Trial(twice, SHAPES).run() == uninterrupted(ADAMW)


@pytest.mark.slow
def test_a_wrappers_own_reduction_is_right_or_refused():
    start, expected = custom_trial("CenteringWrapper", patched=False).run_unsharded()
    try:
        weights = custom_trial("CenteringWrapper").run()
    except OptimizerStateError as error:  # where `item` returns only this rank's part
        weights = custom_trial("CenteringWrapper", gather="gather=True" in str(error)).run()
    assert update_error(start, expected, weights) <= 1e-4


@pytest.mark.slow
@for_each_form
def test_a_wrappers_state_dict_may_have_any_form(tmp_path, form):
    trial = custom_trial("NestsItsStateDict")
    assert trial.train_and_save(tmp_path, form)[1] == trial.resume(tmp_path, form)


class NestsItsOwnStateDict(custom_optimizers.Lion):
    def state_dict(self):
        return {"base": super().state_dict()}


def test_a_state_dict_that_torch_cannot_save_is_reported_early():
    model, _ = ADAMW.build(seed=0)
    with pytest.warns(RuntimeWarning, match="saving may fail"):
        optimizer = patch(NestsItsOwnStateDict(model.parameters()))
    assert "has ['base']" in error_message(get_optimizer_state_dict, model, optimizer)


class CopiesItsAttributes(custom_optimizers.Lamb):
    def __getstate__(self):
        return vars(self)


class RestoresItsAttributes(CopiesItsAttributes):
    def __setstate__(self, state):
        vars(self).update(state)


def through_vars(optimizer):
    memo = {id(optimizer): (duplicate := object.__new__(type(optimizer)))}
    vars(duplicate).update(copy.deepcopy(vars(optimizer), memo))
    return duplicate


def unpickled(optimizer):
    return pickle.loads(pickle.dumps(optimizer))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_vars, unpickled])
@pytest.mark.parametrize("cls", [CopiesItsAttributes, RestoresItsAttributes])
def test_a_copy_of_all_attributes_is_wholly_patched_and_independent(cls, duplicate):
    def step(optimizer):
        params = optimizer.param_groups[0]["params"]
        for p in params:
            p.grad = p.detach().cos()
        optimizer.step()
        return [full_tensor(p).tolist() for p in params], len(optimizer.state)

    _, optimizer = Trial(lambda params: patch(cls(params), gather="owner"), SHAPES).build(seed=0)
    step(optimizer)
    copied = duplicate(optimizer)
    assert step(copied) == step(optimizer)


def test_a_shallow_copy_steps_its_own_groups():
    first, second = (torch.nn.Parameter(torch.ones(2)) for _ in range(2))
    copied = copy.copy(patch(CopiesItsAttributes([first])))
    copied.param_groups = [{"params": [second], "lr": 0.5}]
    first.grad = second.grad = torch.ones(2)
    copied.step()
    assert (first.tolist(), second.tolist()) == ([1, 1], [0.5, 0.5])


@pytest.mark.slow
def test_patching_after_some_steps_is_right_or_refused(tmp_path):
    model, optimizer = trained(
        Trial(OptimizerSpec("torch.optim:AdamW", {"lr": 0.01}, patched=False), SHAPES)
    )
    save(model, patch(optimizer), tmp_path)
    assert ADAMW.finish(model, optimizer) == ADAMW.resume(tmp_path) == uninterrupted(ADAMW)
    optimizer = trained(Trial(OptimizerSpec("torchao.optim:AdamW8bit", patched=False), SHAPES))[1]
    assert "before its first step" in error_message(patch, optimizer)


def test_only_optimizers_are_patched():
    with pytest.raises(TypeError, match="not a Linear"):
        patch(torch.nn.Linear(1, 1))
