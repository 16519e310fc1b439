"""A differential test: what resumes exactly unpatched does so patched, and none goes wrong.

A case is an optimizer, a wrapper, the object that is patched, a form of checkpoint and a history.
The seeds choose a sample of those, in which each pair of optimizer and wrapper appears.
"""

import random
from dataclasses import dataclass
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel

from torch_optim_patch import patch
from torch_optim_patch._sharding.groups import innermost_optimizers
from torch_optim_patch._trial import checkpoints
from torch_optim_patch._trial.optimizers import OptimizerSpec
from torch_optim_patch._trial.training import FixedGradientModel, Trial

from . import custom_optimizers, wrappers
from .trials import ADAMW, custom_trial, error_message, for_each_form, trained, uninterrupted

EVEN = [(6, 8), (4, 6), (8, 4), (2, 6)]


def unpatched(name, **arguments):
    return OptimizerSpec(name, {"lr": 0.01, **arguments}, patched=False)


OPTIMIZERS = {
    "AdamW": unpatched("torch.optim:AdamW"),
    "SGD": unpatched("torch.optim:SGD", momentum=0.9),
    "Adagrad": unpatched("torch.optim:Adagrad"),
    "Muon": unpatched("torch.optim:Muon"),
    "counters": unpatched("tests.custom_optimizers:CountsEverywhere"),
    "dion-like": unpatched("tests.wrappers:GathersItself"),
}


def lookahead(optimizer):
    from pytorch_optimizer import Lookahead

    return Lookahead(optimizer, k=2)


WRAPPERS = {
    "bare": lambda make, params: make(params),
    "forwarder": lambda make, params: wrappers.Forwarder(make(params)),
    "proxy": lambda make, params: wrappers.proxy(wrappers.Forwarder(make(params))),
    "list": lambda make, params: wrappers.Composite(
        wrappers.halves(params, make, OPTIMIZERS["AdamW"])
    ),
    "shared groups": lambda make, params: wrappers.SharesGroups(
        wrappers.halves(params, OPTIMIZERS["AdamW"], make)
    ),
    "Lookahead": lambda make, params: wrappers.Forwarder(lookahead(make(params))),
    "slow weights": lambda make, params: wrappers.SlowWeights(make(params)),
}
FORMS = ["sharded", "flattened", "full", "full everywhere", "offloaded", "not strict"]
HISTORIES = ["plain", "frozen at the save", "pending gradients", "stepped before the load"]


@dataclass(frozen=True)
class Case:
    optimizer: str
    wrapper: str
    target: str
    form: str
    history: str

    def build(self, seed, patched):
        make = partial(WRAPPERS[self.wrapper], OPTIMIZERS[self.optimizer])
        model, optimizer = Trial(make, EVEN).build(seed)
        if patched:
            for each in [optimizer] if self.target == "outer" else innermost_optimizers(optimizer):
                patch(each)
        return model, optimizer

    def resumes_exactly(self, folder, patched):
        model, optimizer = self.build(0, patched)
        ADAMW.train(model, optimizer, range(3))
        self._checkpoint(model, optimizer, folder, loads=False)
        expected = self._finish(model, optimizer)
        model, optimizer = self.build(1, patched)
        if self.history == "pending gradients":
            model(9).backward()
        elif self.history == "stepped before the load":
            ADAMW.train(model, optimizer, range(7, 9))
        self._checkpoint(model, optimizer, folder, loads=True)
        model.zero_grad()
        return self._finish(model, optimizer) == expected

    def _finish(self, model, optimizer):
        for group in optimizer.param_groups:  # as a scheduler does, through the outer object
            group["lr"] *= 0.5
        return ADAMW.finish(model, optimizer)

    def _checkpoint(self, model, optimizer, folder, loads):
        model.weights[1].requires_grad = self.history != "frozen at the save"
        if self.form in ("offloaded", "not strict"):
            options = StateDictOptions(
                cpu_offload=self.form == "offloaded", strict=self.form == "offloaded"
            )
            state = get_optimizer_state_dict(model, optimizer, options=options)
            (dcp.load if loads else dcp.save)(
                {"model": model, "optimizer": state}, checkpoint_id=folder
            )
            if loads:
                set_optimizer_state_dict(model, optimizer, state, options=options)
        else:
            (checkpoints.load if loads else checkpoints.save)(model, optimizer, folder, self.form)
        model.weights[1].requires_grad = True


def sample(seed):
    choose = random.Random(seed)
    for optimizer, wrapper in product(OPTIMIZERS, WRAPPERS):
        rest = map(choose.choice, (["outer", "inner"], FORMS, HISTORIES))
        case = Case(optimizer, wrapper, *rest)
        is_quick = (optimizer, wrapper) in [("AdamW", "list"), ("AdamW", "proxy")]
        marks = [] if is_quick else pytest.mark.slow
        yield pytest.param(case, id=", ".join(vars(case).values()), marks=marks)


def outcome(case, folder, patched):
    folder.mkdir(exist_ok=True)
    try:
        return "exact" if case.resumes_exactly(folder, patched) else "wrong"
    except (Exception, CheckpointException) as error:
        return f"raises {error!r}"


@pytest.mark.parametrize("case", [*sample(seed=0)])
def test_patching_is_never_worse(ranks, tmp_path, case):
    after = ranks(2, outcome, case, tmp_path / "patched", True)
    if after == "exact":
        return
    # A wrapper that is not patched keeps its own faults, such as an op that DTensors lack.
    assert (case.wrapper, case.target) == ("Lookahead", "inner"), after
    before = ranks(2, outcome, case, tmp_path / "unpatched", False)
    assert before != "exact", after
    assert after != "wrong" or before == "wrong", before


@pytest.mark.on_ranks(2)
def test_the_differential_test_sees_torchs_own_loss_of_state(tmp_path):
    case = Case("AdamW", "bare", "outer", "sharded", "frozen at the save")
    assert outcome(case, tmp_path, patched=False) == "wrong"


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("target", ["outer", "inner"])
@pytest.mark.parametrize("depth", [1, 3])
def test_a_missing_key_is_refused_through_any_depth_of_wrappers(depth, target):
    model, optimizer = trained(ADAMW if target == "inner" else Trial(OPTIMIZERS["AdamW"], EVEN))
    for _ in range(depth):
        optimizer = wrappers.Forwarder(optimizer)
    if target == "outer":
        patch(optimizer)
    options = StateDictOptions(full_state_dict=True)
    state = get_optimizer_state_dict(model, optimizer, options=options)
    del state["state"]["weights.1"]["exp_avg_sq"]
    message = error_message(set_optimizer_state_dict, model, optimizer, state, options=options)
    assert "'weights.1': it has no 'exp_avg_sq'" in message


@pytest.mark.slow
@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("wrapper", ["list", "shared groups", "Lookahead", "slow weights"])
def test_a_wrappers_own_state_dict_can_be_given_to_dcp(tmp_path, wrapper):
    case = Case("AdamW", wrapper, "outer", "sharded", "plain")
    model, optimizer = case.build(0, patched=True)
    ADAMW.train(model, optimizer, range(3))
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path)
    expected, (model, optimizer) = ADAMW.finish(model, optimizer), case.build(1, patched=True)
    dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path)
    assert ADAMW.finish(model, optimizer) == expected


class DataParallel(Trial):
    def build(self, seed):
        model = FixedGradientModel(self.shapes, self.dtype, seed)
        return model, self.make_optimizer(list(model.parameters()))


@pytest.mark.slow
@for_each_form
@pytest.mark.parametrize(("kind", "gather"), [(DataParallel, False), (Trial, True)])
def test_state_that_the_ranks_divide_is_saved_by_its_owners(ranks, tmp_path, kind, gather, form):
    trial = kind(OptimizerSpec("tests.wrappers:TakesTurns", gather=gather), EVEN)
    _, expected = ranks(2, trial.train_and_save, tmp_path, form)
    assert expected == ranks(1, trial.run_unsharded)[1]
    assert ranks(2, trial.resume, tmp_path, form) == expected
    assert ranks(3, trial.resume, tmp_path, form) == expected


@pytest.mark.on_ranks(2)
def test_a_data_parallel_optimizer_is_refused_on_shards():
    message = error_message(Trial(OptimizerSpec("tests.wrappers:TakesTurns"), EVEN).build, seed=0)
    assert "communicates between ranks" in message
    assert "owner" not in message


def under_fsdp1(make, patched=True):
    model = FixedGradientModel(EVEN, torch.float32, seed=0)
    model = FullyShardedDataParallel(model, use_orig_params=True, device_id=torch.device("cpu"))
    optimizer = make(model.parameters())
    return model, patch(optimizer) if patched else optimizer


@pytest.mark.slow
@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("make", [torch.optim.AdamW, custom_optimizers.Lion])
def test_under_fsdp1_an_elementwise_optimizer_is_as_torch_has_it(make):
    def run(patched):
        model, optimizer = under_fsdp1(make, patched)
        assert not optimizer.state_dict()["state"]
        weights = ADAMW.train(model, optimizer, range(2))
        return weights, str(FullyShardedDataParallel.optim_state_dict(model, optimizer))

    assert run(patched=True) == run(patched=False)


class NormsOnlyMatrices(custom_optimizers.Lamb):
    def direction(self, p, state, group):
        return super().direction(p, state, group) if p.ndim == 2 else p.grad


@pytest.mark.slow
@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("make", [torch.optim.Adafactor, NormsOnlyMatrices])
def test_under_fsdp1_any_other_is_refused(make):
    assert "FSDP1 is not supported" in error_message(under_fsdp1, make)


@pytest.mark.on_ranks(2)
def test_a_closure_is_not_guarded_as_the_optimizers_own_code_is():
    def closure():
        model(0).backward()
        for p in teacher.parameters():
            p.data = p.data.clone()

    trial = custom_trial("CountsEverywhere")
    (model, optimizer), (teacher, _) = trial.build(seed=0), ADAMW.build(seed=1)
    optimizer.step(closure)
    optimizer.zero_grad()
    assert trial.train(model, optimizer, range(1, 5)) == uninterrupted(trial)


@pytest.mark.on_ranks(2)
def test_a_kept_reference_to_the_unpatched_step_is_refused():
    model, optimizer = Trial(custom_optimizers.Lamb, EVEN).build(seed=0)
    step = optimizer.step  # as Accelerate keeps it, with a gradient scaler
    patch(optimizer, gather="owner")
    model(0).backward()
    assert "unpatched step" in error_message(step)
