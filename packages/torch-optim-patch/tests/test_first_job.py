"""A set-up resumes, or says in its first job that it will not. No load drops or borrows state."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import CheckpointException, DefaultLoadPlanner
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from torch_optim_patch import LoadPlanner, patch
from torch_optim_patch._trial.checkpoints import load, save
from torch_optim_patch._trial.optimizers import OptimizerSpec
from torch_optim_patch._trial.training import Trial

from .trials import (
    ADAMW,
    SHAPES,
    SPECS,
    custom_trial,
    error_message,
    for_each_form,
    quick_only,
    trained,
    uninterrupted,
)

pytestmark = pytest.mark.on_ranks(2)


class OwnPlanner(DefaultLoadPlanner):
    pass


@pytest.mark.parametrize(
    ("form", "planner"),
    [
        ("sharded", None),
        ("flattened", None),
        ("full", None),
        ("sharded", OwnPlanner),
        ("flattened", LoadPlanner),
    ],
)
def test_a_parameter_that_is_frozen_at_the_checkpoint_keeps_its_state(tmp_path, form, planner):
    model, optimizer = trained(ADAMW)
    model.weights[0].requires_grad = False
    save(model, optimizer, tmp_path, form)
    model, optimizer = ADAMW.build(seed=1)
    model.weights[0].requires_grad = False
    arguments = [optimizer] if planner is LoadPlanner else []
    load(model, optimizer, tmp_path, form, planner and planner(*arguments))
    model.weights[0].requires_grad = True
    assert ADAMW.finish(model, optimizer) == uninterrupted(ADAMW)


@pytest.mark.parametrize("form", ["sharded", "full"])
def test_the_state_of_a_parameter_that_the_optimizer_lacks_is_not_dropped(tmp_path, form):
    ADAMW.train_and_save(tmp_path, form)
    model, optimizer = Trial(lambda params: SPECS["adamw"](params[1:]), SHAPES).build(seed=1)
    message = error_message(load, model, optimizer, tmp_path, form)
    assert "'weights.0': it has saved state" in message


def torchs(name, **arguments):
    return Trial(OptimizerSpec(f"torch.optim:{name}", arguments), SHAPES[1:3])


PAIRS = {
    "AdamW into SGD": (torchs("AdamW"), torchs("SGD")),
    "RMSprop into SGD": (torchs("RMSprop", momentum=0.9), torchs("SGD", momentum=0.9)),
    "Adam into RAdam": (torchs("Adam"), torchs("RAdam")),
    "RAdam into Adam": (torchs("RAdam"), torchs("Adam")),
    "RMSprop into a subset of its keys": (
        torchs("RMSprop", momentum=0.9),
        Trial(OptimizerSpec("tests.test_first_job:OnlyMomentum"), SHAPES[1:3]),
    ),
}


class OnlyMomentum(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            p -= self.state[p].setdefault("momentum_buffer", torch.zeros_like(p)).add_(p.grad)


@for_each_form
@pytest.mark.parametrize("pair", quick_only(["AdamW into SGD"], PAIRS))
def test_another_optimizers_checkpoint_is_refused(tmp_path, pair, form):
    pair[0].train_and_save(tmp_path, form)
    model, optimizer = pair[1].build(seed=1)
    message = error_message(load, model, optimizer, tmp_path, form, LoadPlanner(optimizer))
    assert "another optimizer saved it" in message
    assert not optimizer.state


def test_an_older_versions_groups_and_a_schedulers_options_still_load():
    model, optimizer = trained(ADAMW)
    state = optimizer.state_dict()
    del state["param_groups"][0]["fused"], state["param_groups"][0]["decoupled_weight_decay"]
    state["param_groups"][0]["initial_lr"] = 0.01
    optimizer.load_state_dict(state)
    assert ADAMW.finish(model, optimizer) == uninterrupted(ADAMW)


@pytest.mark.parametrize("bad", [{}, None, {"state": 1, "param_groups": 2}], ids=str)
@pytest.mark.parametrize("through_torch", [False, True])
def test_when_one_rank_refuses_all_raise(bad, through_torch):
    model, optimizer = trained(ADAMW)
    get, call = optimizer.state_dict, optimizer.load_state_dict
    if through_torch:
        get = partial(get_optimizer_state_dict, model, optimizer)
        call = partial(set_optimizer_state_dict, model, optimizer)
    state = get()
    messages = [None, None]
    dist.all_gather_object(messages, error_message(call, bad if dist.get_rank() else state))
    assert messages[0] == messages[1]
    assert ADAMW.finish(model, optimizer) == uninterrupted(ADAMW)


def test_a_parameter_that_rank_0s_full_state_dict_lacks_is_named_on_every_rank():
    model, optimizer = trained(ADAMW)
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    if state := get_optimizer_state_dict(model, optimizer, options=options):
        del state["state"]["weights.2"]
    message = error_message(set_optimizer_state_dict, model, optimizer, state, options=options)
    assert "'weights.2': the state dict has no state" in message


def test_a_partly_blank_entry_is_refused(tmp_path):
    state = get_optimizer_state_dict(*trained(ADAMW))
    del state["state"]["weights.1"]["exp_avg_sq"]
    dcp.save(state, checkpoint_id=tmp_path)
    model, optimizer = ADAMW.build(seed=1)
    state = get_optimizer_state_dict(model, optimizer)
    with pytest.raises(CheckpointException, match="Missing key"):
        dcp.load(state, checkpoint_id=tmp_path)
    dcp.load(state, checkpoint_id=tmp_path, planner=DefaultLoadPlanner(allow_partial_load=True))
    message = error_message(set_optimizer_state_dict, model, optimizer, state)
    assert "'weights.1': it has no 'exp_avg_sq'" in message


@pytest.mark.slow
@for_each_form
@pytest.mark.parametrize(
    ("name", "gather"),
    [("KeepsLists", True), ("KeepsScratch", False), ("NegatesGradients", False)],
)
def test_unusual_state_resumes(tmp_path, name, gather, form):
    trial = custom_trial(name, gather=gather)
    _, expected = trial.train_and_save(tmp_path, form)
    assert trial.resume(tmp_path, form) == expected == trial.run_unsharded()[1]


def test_state_that_no_checkpoint_can_hold_fails_at_the_first_save(tmp_path):
    assert "attribute 'momenta'" in error_message(custom_trial("KeysById").train_and_save, tmp_path)


def with_bfloat16_moments(params):
    """Create the moments in a hook, as torchtitan's `fused_opt_states_bf16` does."""

    def create(optimizer, *_):
        for p in params:
            optimizer.state[p].setdefault("momentum", torch.zeros_like(p, dtype=torch.bfloat16))

    optimizer = custom_trial("Lion").make_optimizer(params)
    optimizer.register_step_pre_hook(create)
    return optimizer


def test_state_of_an_unpredicted_dtype_keeps_it(tmp_path):
    trial = Trial(with_bfloat16_moments, SHAPES)
    trial.train_and_save(tmp_path)
    model, optimizer = trial.build(seed=1)
    load(model, optimizer, tmp_path)
    assert {state["momentum"].dtype for state in optimizer.state.values()} == {torch.bfloat16}


def test_a_patch_from_a_callback_is_refused_only_if_the_next_job_could_not_load():
    def on_train_begin(optimizer, **options):
        return patch(optimizer, **options)

    params = list(ADAMW.build(seed=0)[0].parameters())
    optimizer = torch.optim.AdamW(params)
    assert "enable()" in error_message(on_train_begin, optimizer, gather="owner")
    assert "step" not in vars(optimizer)
    assert on_train_begin(optimizer).state_dict()["state"]
