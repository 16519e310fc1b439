"""What users do around torch's checkpoint calls, on two real ranks. Each case runs on both."""

import copy
import pickle
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import DTensor, Partial

from torch_optim_patch import OptimizerStateError, patch
from torch_optim_patch._trial.checkpoints import load, save
from torch_optim_patch._trial.optimizers import OptimizerSpec
from torch_optim_patch._trial.training import FixedGradientModel, Trial, gradient, update_error

from . import custom_optimizers
from .batch import Batch

SHAPES = [(21, 256), (7, 13), (5,), (1, 8)]
FULL = StateDictOptions(full_state_dict=True)
SPECS = {
    "adamw": OptimizerSpec("torch.optim:AdamW", {"lr": 0.01}),
    "dampened": OptimizerSpec("torch.optim:SGD", {"lr": 0.01, "momentum": 0.9, "dampening": 0.5}),
    "schedulefree": OptimizerSpec("schedulefree:AdamWScheduleFree", {"lr": 0.01}),
    "bitsandbytes": OptimizerSpec("bitsandbytes.optim:AdamW8bit", {"lr": 0.01}),
    "prodigy": OptimizerSpec("prodigyopt:Prodigy", {"d0": 1e-3}),
    "counters": OptimizerSpec("tests.custom_optimizers:CountsEverywhere"),
}
ADAMW = Trial(SPECS["adamw"], SHAPES)
CASES = {}


def case(function):
    CASES[function.__name__] = (function,)
    return function


def for_each_recipe(function):
    for name, spec in SPECS.items():
        CASES[f"{function.__name__}-{name}"] = function, Trial(spec, SHAPES)
    return function


def refusal(call, *arguments, **options):
    with pytest.raises(OptimizerStateError) as caught:
        call(*arguments, **options)
    return str(caught.value)


def trained(trial, steps=3):
    model, optimizer = trial.build(seed=0)
    trial.train(model, optimizer, range(steps))
    return model, optimizer


@for_each_recipe
def asking_for_state_changes_nothing(folder, trial):
    model, optimizer = trial.build(seed=0)
    generators = torch.get_rng_state(), random.getstate()
    for step in range(5):
        get_optimizer_state_dict(model, optimizer)
        assert step or not optimizer.state
        weights = trial.train(model, optimizer, range(step, step + 1))
    assert weights == trial.run()
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert random.getstate() == generators[1]


@for_each_recipe
def a_checkpoint_from_before_the_first_step_resets_the_state(folder, trial):
    for form in "sharded", "flattened", "full":
        save(*trained(trial, steps=0), folder, form)
        model, optimizer = trained(trial)
        load(model, optimizer, folder, form)
        assert not any(optimizer.state.values())
        assert trial.train(model, optimizer, range(5)) == trial.run()


@for_each_recipe
def leftover_gradients_do_not_break_a_load(folder, trial):
    _, expected = trial.train_and_save(folder)
    model, optimizer = trial.build(seed=1)
    model(9).backward()
    load(model, optimizer, folder)
    optimizer.zero_grad()
    assert trial.finish(model, optimizer) == expected


class UsesOneLate(Trial):
    def train(self, model, optimizer, steps):
        def drop_gradient(*_):
            optimizer.param_groups[0]["params"][0].grad = None

        with optimizer.register_step_pre_hook(drop_gradient):
            super().train(model, optimizer, range(steps.start, min(steps.stop, 4)))
        return super().train(model, optimizer, range(max(steps.start, 4), steps.stop))


@for_each_recipe
def a_parameter_that_has_had_no_gradient_starts_afresh(folder, trial):
    trial = UsesOneLate(trial.make_optimizer, trial.shapes)
    for form in "sharded", "flattened", "full":
        _, expected = trial.train_and_save(folder, form)
        assert trial.resume(folder, form) == expected


@for_each_recipe
def the_optimizer_itself_can_be_given_to_dcp(folder, trial):
    model, optimizer = trained(trial)
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder)
    expected, (model, optimizer) = trial.finish(model, optimizer), trial.build(seed=1)
    dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=folder)
    assert trial.finish(model, optimizer) == expected


@for_each_recipe
def a_closure_makes_the_gradients(folder, trial):
    if "Counts" not in trial.make_optimizer.name:  # which ignores it
        model, optimizer = trained(trial, steps=0)
        for step in range(5):
            assert optimizer.step(lambda step=step: model(step).backward() or step) == step
            optimizer.zero_grad()
        assert trial.train(model, optimizer, range(0)) == trial.run()


@for_each_recipe
def an_unsharded_runs_state_moves_onto_shards_and_back(folder, trial):
    model = FixedGradientModel(trial.shapes, trial.dtype, seed=0)
    optimizer = trial.make_optimizer(model.parameters())
    start = trial.train(model, optimizer, range(3))
    save(model, optimizer, folder)
    expected = trial.finish(model, optimizer)
    assert update_error(start, expected, trial.resume(folder)) <= 0.02
    start, expected = trial.train_and_save(folder)
    load(model, optimizer, folder)
    assert update_error(start, expected, trial.finish(model, optimizer)) <= 0.02


@case
def a_key_missing_from_a_full_state_dict_is_named_on_every_rank(folder):
    model, optimizer = trained(ADAMW)
    state = get_optimizer_state_dict(model, optimizer, options=FULL)
    del state["state"]["weights.3"]["exp_avg_sq"]
    state["state"]["weights.0"]["exp_avg"] *= 2
    for broadcast in False, True:
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        given = {} if broadcast and dist.get_rank() else state
        message = refusal(set_optimizer_state_dict, model, optimizer, given, options=options)
        assert "'weights.3': it has no 'exp_avg_sq'" in message
    assert ADAMW.finish(model, optimizer) == ADAMW.run()


@case
def state_that_the_template_did_not_ask_for_is_not_lost(folder):
    Trial(OptimizerSpec("torch.optim:AdamW", {"amsgrad": True}), SHAPES).train_and_save(folder)
    assert "'weights.0': it has no 'max_exp_avg_sq'" in refusal(ADAMW.resume, folder)


@case
def ranks_that_were_given_different_keys_all_refuse(folder):
    model, optimizer = trained(ADAMW)
    state = optimizer.state_dict()
    if dist.get_rank():
        state["state"][1]["extra"] = 1
    assert "different keys" in refusal(optimizer.load_state_dict, state)
    assert ADAMW.finish(model, optimizer) == ADAMW.run()


@case
def another_optimizers_state_and_other_shapes_are_refused(folder):
    model, optimizer = trained(ADAMW)
    foreign = trained(Trial(SPECS["dampened"], SHAPES))[1].state_dict()
    foreign["param_groups"] = optimizer.state_dict()["param_groups"]
    assert "it has ['momentum_buffer']" in refusal(optimizer.load_state_dict, foreign)
    other = trained(Trial(SPECS["adamw"], [(20, 256), *SHAPES[1:]]))[1].state_dict()
    assert "has shape (20, 256), not (21, 256)" in refusal(optimizer.load_state_dict, other)
    fewer = trained(Trial(SPECS["adamw"], SHAPES[1:]))[1].state_dict()
    assert "groups of [3] parameters" in refusal(optimizer.load_state_dict, fewer)
    assert ADAMW.finish(model, optimizer) == ADAMW.run()


def in_groups(params):
    params[1].requires_grad = False
    groups = [{"params": params[:2], "lr": 0.02}, {"params": params[2:3], "weight_decay": 0.5}]
    optimizer = patch(torch.optim.AdamW(groups))
    optimizer.add_param_group({"params": params[3:], "amsgrad": True})
    return optimizer


@case
def groups_and_frozen_parameters(folder):
    trial = Trial(in_groups, SHAPES)
    for form in "sharded", "flattened", "full":
        _, expected = trial.train_and_save(folder, form)
        assert trial.resume(folder, form) == expected == trial.run_unsharded()[1]


def adagrad_with_a_frozen_parameter(params):
    params[1].requires_grad = False
    return patch(torch.optim.Adagrad(params, initial_accumulator_value=0.5))


@case
def state_that_a_constructor_makes_for_a_frozen_parameter_stays(folder):
    trial = Trial(adagrad_with_a_frozen_parameter, SHAPES)
    _, expected = trial.train_and_save(folder)
    model, optimizer = trial.build(seed=1)
    load(model, optimizer, folder)
    assert len(optimizer.state) == len(SHAPES)
    assert trial.finish(model, optimizer) == expected


@case
def state_of_a_parameter_frozen_later_is_not_dropped_quietly(folder):
    model, optimizer = trained(ADAMW)
    optimizer.param_groups[0]["params"][1].requires_grad = False
    save(model, optimizer, folder)
    assert "'weights.1': it is frozen" in refusal(load, model, optimizer, folder)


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
    optimizer.register_step_post_hook(lambda it, *_: seen.append(it.param_groups[0]["params"][0]))
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lr_scheduler")
        for step in range(5):
            scaler.scale(model(step) * (float("inf") if step == 2 else 1)).backward()
            scaler.step(optimizer), scaler.update(), scheduler.step(), optimizer.zero_grad()
    assert [it is optimizer.param_groups[0]["params"][0] for it in seen] == [True] * 4
    return trial.train(model, optimizer, range(0))


@case
def schedulers_hooks_and_the_gradient_scaler(folder):
    for name in "torch.optim:AdamW", "torch.optim:Adafactor", "bitsandbytes.optim:AdamW":
        expected = scheduled(name, early=False, patched=False)
        assert scheduled(name, early=True) == scheduled(name, early=False) == expected


@case
def only_that_optimizer_changes(folder):
    before = dict(vars(torch.optim.Adafactor)) | {"step": None}
    optimizer = trained(Trial(OptimizerSpec("torch.optim:Adafactor"), SHAPES))[1]
    step = optimizer.step
    assert patch(optimizer).step is step
    assert type(optimizer) is torch.optim.Adafactor
    assert dict(vars(torch.optim.Adafactor)) | {"step": None} == before
    assert copy.deepcopy(optimizer.state).default_factory is dict
    assert len(pickle.loads(pickle.dumps(optimizer)).state) == len(SHAPES)
    assert "before the optimizer's first step" in refusal(patch, optimizer, gather=True)


def local_elements(optimizer):
    tensors = [it for state in optimizer.state.values() for it in state.values()]
    return sum(
        getattr(it, "to_local", lambda it=it: it)().numel() for it in tensors if torch.is_tensor(it)
    )


@case
def large_state_stays_sharded(folder):
    names = ["torch.optim:Adafactor", "prodigyopt:Prodigy", "tests.custom_optimizers:PlainState"]
    shapes = {"torch.optim:Adafactor": [(1001,)]}
    for name in [*names, "torch.optim:Muon"][: 3 + hasattr(torch.optim, "Muon")]:
        trial = Trial(OptimizerSpec(name), shapes.get(name, [(101, 16)]))
        model = FixedGradientModel(trial.shapes, trial.dtype, seed=0)
        unsharded = trial.make_optimizer(model.parameters())
        trial.train(model, unsharded, range(1))
        assert local_elements(trained(trial)[1]) < 0.52 * local_elements(unsharded)


@case
def an_optimizer_that_looks_across_a_tensor_is_refused(folder):
    for name in "Lamb", "ClipsRarely", "NormsWhenLarge", "NormalizedAdam", "CenteringWrapper":
        trial = Trial(OptimizerSpec(f"tests.custom_optimizers:{name}"), SHAPES)
        assert "patch(optimizer, gather=True)" in refusal(trial.build, seed=0)
    model, optimizer = Trial(OptimizerSpec("bitsandbytes.optim:LAMB"), SHAPES).build(seed=0)
    before = ADAMW.train(model, optimizer, range(0))
    assert "patch(optimizer, gather=True)" in refusal(ADAMW.train, model, optimizer, range(1))
    assert ADAMW.train(model, optimizer, range(0)) == before


@case
def parameters_that_are_thawed_later_are_rehearsed_then(folder):
    model, _ = ADAMW.build(seed=0)
    optimizer = patch(custom_optimizers.Lamb(model.requires_grad_(False).parameters()))
    for p in model.requires_grad_().parameters():
        p.grad = torch.ones_like(p)
    assert "gather=True" in refusal(optimizer.step)


@case
def a_rehearsal_draws_none_of_the_programs_random_numbers(folder):
    def generators():
        return random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()

    before = generators()
    Trial(OptimizerSpec("tests.custom_optimizers:Dithers"), SHAPES).build(seed=0)
    assert generators() == before


@case
def a_pending_backward_pass_notices_a_lent_step(folder):
    model, optimizer = Trial(SPECS["bitsandbytes"], SHAPES).build(seed=0)
    weight = next(model.parameters())
    weight.grad, loss = torch.ones_like(weight), (weight * weight).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@case
def a_norm_that_starts_after_the_rehearsal_is_still_right(folder):
    trial = Trial(OptimizerSpec("tests.custom_optimizers:NormsMuchLater"), SHAPES)
    model = FixedGradientModel(trial.shapes, trial.dtype, seed=0)
    runs = [(model, custom_optimizers.NormsMuchLater(model.parameters())), trial.build(seed=0)]
    start, _ = (trial.train(*run, range(30)) for run in runs)
    assert update_error(start, *(trial.train(*run, range(3)) for run in runs)) < 1e-2


def beside_unsharded(name, **options):
    trial = Trial(OptimizerSpec(f"tests.custom_optimizers:{name}", **options), SHAPES)
    model = FixedGradientModel(trial.shapes, trial.dtype, seed=0)
    return (model, getattr(custom_optimizers, name)(model.parameters())), trial.build(seed=0)


@case
def assigning_data_is_never_silently_ignored(folder):
    with pytest.warns(RuntimeWarning, match="gathered tensors"):
        runs = beside_unsharded("NoisyAssignsData")
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        runs += beside_unsharded("Noisy")
    first, *others = (ADAMW.train(*run, range(3)) for run in runs)
    assert others == [first] * 3
    _, late = beside_unsharded("AssignsDataMuchLater")
    assert "assigns to a tensor's data" in refusal(ADAMW.train, *late, range(15))


@case
def a_gathered_step_is_split_only_where_that_changes_nothing(folder):
    def train(model, optimizer, *arguments):
        for step in range(3):
            model(step).backward()
            model.weights[1].grad = None
            optimizer.step(*arguments)
            optimizer.zero_grad()
        return ADAMW.train(model, optimizer, range(0))

    calls = [("UsesTheLoss", lambda: 3.0), ("UsesTheLoss", None, 3.0), ["DecaysUnused"], ["Masked"]]
    for name, *arguments in calls:
        expected, got = (train(*run, *arguments) for run in beside_unsharded(name, gather=True))
        assert got == expected, name


@case
def a_wrapper_is_patched_as_a_whole(folder):
    for name, gather in ("Wrapper", False), ("CenteringWrapper", True):
        trial = Trial(OptimizerSpec(f"tests.custom_optimizers:{name}", gather=gather), SHAPES)
        expected = ADAMW.train(*beside_unsharded(name, gather=gather)[0], range(5))
        for form in "sharded", "flattened", "full":
            assert trial.train_and_save(folder, form)[1] == trial.resume(folder, form) == expected
    _, optimizer = trial.build(seed=0)
    assert "only the wrapper" in refusal(patch, optimizer.optimizer)
    params = optimizer.param_groups[0]["params"]
    twice = custom_optimizers.Wrapper(params, inner=lambda it, lr: SPECS["adamw"](it))
    assert "only the wrapper" in refusal(patch, twice)
    with pytest.warns(RuntimeWarning, match="saving may fail"):
        optimizer = patch(custom_optimizers.NestsItsStateDict(params))
    assert "has ['base']" in refusal(optimizer.state_dict)


def with_momentum_from_a_scheduler(params):
    optimizer = patch(torch.optim.SGD(params))
    torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.1, total_steps=10)
    return optimizer


@case
def a_setting_that_began_as_an_integer_can_change(folder):
    trial = Trial(with_momentum_from_a_scheduler, SHAPES)
    _, expected = trial.train_and_save(folder)
    assert trial.resume(folder) == expected


@case
def patching_after_some_steps_is_right_or_refused(folder):
    model, optimizer = trained(
        Trial(OptimizerSpec("torch.optim:AdamW", {"lr": 0.01}, False), SHAPES)
    )
    save(model, patch(optimizer), folder)
    assert ADAMW.finish(model, optimizer) == ADAMW.resume(folder) == ADAMW.run()
    optimizer = trained(Trial(OptimizerSpec("torchao.optim:AdamW8bit", patched=False), SHAPES))[1]
    assert "before its first step" in refusal(patch, optimizer)


@case
def gathering_takes_one_tensor_at_a_time_where_it_can(folder):
    def watched(base):
        class Watched(base):
            def begin(self):
                held.append(sum(p.numel() > 0 for p in self.param_groups[0]["params"]))
                super().begin()

        held = []
        model, optimizer = Trial(lambda it: patch(Watched(it), gather=True), SHAPES).build(seed=0)
        held.clear()
        ADAMW.train(model, optimizer, range(1))
        return held

    assert watched(custom_optimizers.Lamb) == [1] * len(SHAPES)
    assert watched(custom_optimizers.ClipsRarely) == [len(SHAPES)]


@case
def state_in_attributes_steps_rightly_and_is_not_lost_quietly(folder):
    trial = Trial(OptimizerSpec("tests.custom_optimizers:KeepsLists", gather=True), SHAPES)
    assert trial.train_and_save(folder)[1] == trial.run_unsharded()[1]
    assert "attributes ['momenta']" in refusal(trial.resume, folder)


@case
def lbfgs_evaluates_its_closure_on_the_real_model(folder):
    def minimize(model, optimizer):
        def closure():
            optimizer.zero_grad()
            for p in optimizer.param_groups[0]["params"]:
                p.grad = p.detach() ** 3 + p.detach() - 1
            return torch.rand(()) * 0 + next(losses)

        losses = iter(range(100, 0, -1))
        optimizer.step(closure), optimizer.step(closure)
        return trial.train(model, optimizer, range(0))

    trial = Trial(OptimizerSpec("torch.optim:LBFGS", {"max_iter": 3}, gather=True), SHAPES)
    model = FixedGradientModel(trial.shapes, trial.dtype, seed=0)
    expected = minimize(model, torch.optim.LBFGS(model.parameters(), max_iter=3))
    assert minimize(*trial.build(seed=0)) == expected


@case
def a_closure_is_evaluated_where_the_optimizer_has_put_the_weights(folder):
    from bitsandbytes.optim import AdamW8bit

    def minimize(model, optimizer):
        def closure():
            calls.append(None)
            for p in model.parameters():
                p.grad = p.detach() - 0.04

        calls = []
        optimizer.step(closure), optimizer.step(closure)
        return len(calls), ADAMW.train(model, optimizer, range(0))

    for base in custom_optimizers.Lamb, AdamW8bit:
        cls = type("Sharp", (custom_optimizers.LooksUphill, base), {})
        model = FixedGradientModel(SHAPES, torch.float32, seed=0)
        trial = Trial(lambda params, cls=cls: patch(cls(params), gather=True), SHAPES)
        assert minimize(*trial.build(seed=0)) == minimize(model, cls(model.parameters())), base


@case
def a_partial_gradient_is_summed_before_a_local_step(folder):
    flashoptim = Trial(
        OptimizerSpec("flashoptim:FlashAdamW", {"master_weight_bits": None}), [(7, 13)]
    )
    for trial in Trial(SPECS["bitsandbytes"], SHAPES), flashoptim:
        model, optimizer = trial.build(seed=0)
        for step in range(5):
            for p in model.parameters():
                term = gradient(p.shape, step) * (3 if dist.get_rank() else -2)
                p.grad = DTensor.from_local(term, p.device_mesh, [Partial()])
            optimizer.step()
        assert trial.train(model, optimizer, range(0)) == trial.run()


@case
def bitsandbytes_overrides_still_find_their_parameter(folder):
    from bitsandbytes.optim import GlobalOptimManager

    model, optimizer = Trial(SPECS["bitsandbytes"], [(32, 256)] * 2).build(seed=0)
    first, second = model.parameters()
    GlobalOptimManager.get_instance().override_config(second, "optim_bits", 32)
    ADAMW.train(model, optimizer, range(1))
    GlobalOptimManager.get_instance().initialize()
    dtypes = [optimizer.state[it]["state1"].dtype for it in (first, second)]
    assert dtypes == [torch.uint8, torch.float32]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folders = {name: Path(tmp_path_factory.mktemp("case")) for name in CASES}
    return Batch(2, {name: (it[0], folders[name], *it[1:]) for name, it in CASES.items()})


@pytest.mark.parametrize("name", CASES)
def test_case(results, name):
    assert results[name] is None


def test_only_optimizers_are_patched():
    with pytest.raises(TypeError, match="not a Linear"):
        patch(torch.nn.Linear(1, 1))
