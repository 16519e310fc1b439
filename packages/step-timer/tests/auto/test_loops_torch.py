import copy
import gc
import multiprocessing
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from step_timer import report
from step_timer._auto import probes
from step_timer._auto.framework import Framework
from step_timer._auto.tracker import Tracker

from ..support.clock import sleep
from ..support.commands import command
from ..support.programs import (
    FAULTS,
    SIMULATED_SITE,
    assert_rank_1_straggles,
    script,
    seconds,
    timed,
)


def compiled(how):
    torch.manual_seed(0)
    graphs, model = [], nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())
    options = {"backend": lambda graph, _: graphs.append(graph) or graph.forward}

    def loss_of(batch):
        return model(batch).mean()

    def step(batch):
        loss_of(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    if how == "function":
        loss_of = torch.compile(loss_of, fullgraph=True, **options)
    elif how == "whole step":
        step = torch.compile(step, **options)
    for index, batch in enumerate(DataLoader(torch.rand(24, 4), 4)):
        if index == (2 if "late" in how else 0) and "module" in how:
            model = torch.compile(model, fullgraph=True, **options)
        if index == (2 if "late" in how else 0) and "in place" in how:
            model.compile(fullgraph=True, **options)
        step(batch)
    torch.compiler.reset()
    return len(graphs), [parameter.tolist() for parameter in model.parameters()]


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", ["module", "module, late", "in place", "in place, late", "function", "whole step"]
)
def test_compiled_programs_make_the_same_graphs_and_weights(tmp_path, how):
    found, result = timed(tmp_path, compiled, how)
    assert result == compiled(how)
    assert found["steps"] == 6
    # torch 2.7 makes no graph of one of its own modules that is compiled in place.
    assert seconds(found)["compile"] > 0 or ("in place" in how and result[0] == 0)


def awkward(how):
    import toy

    model = toy.Model(lambda: sleep(0.005))
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")
    if how == "LBFGS":
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    if how == "in backward":
        for parameter in model.parameters():
            own = torch.optim.SGD([parameter])
            parameter.register_post_accumulate_grad_hook(lambda _, own=own: own.step())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    workers = 1 if how == "workers" else 0
    for step, batch in enumerate(DataLoader(toy.Rows(40, 0), 4, num_workers=workers)):
        if how == "LBFGS":
            optimizer.step(lambda batch=batch: ((loss := model(batch)).backward(), loss)[1])
        elif how == "overflow":
            scaler.scale(model(batch) * (torch.inf if step % 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            loss = (
                checkpoint(model, batch, use_reentrant=False)
                if how == "recompute"
                else model(batch)
            )
            loss.backward()
            pickle.dumps(loss.detach())
            if how != "in backward":
                optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("how", ["LBFGS", "overflow", "recompute", "in backward", "workers"])
def test_a_step_is_one_update(tmp_path, how):
    found, _ = timed(tmp_path, awkward, how)
    spent = seconds(found)
    assert (found["steps"], found["warnings"]) == (10, [])
    assert spent["forward"] >= 0.04
    assert spent["checkpoint"] == spent["evaluation"] == 0


def accelerated():
    import accelerate
    import toy

    accelerator, model = (
        accelerate.Accelerator(gradient_accumulation_steps=4, cpu=True),
        toy.Model(),
    )
    parts = model, torch.optim.SGD(model.parameters()), DataLoader(toy.Rows(10, 0))
    model, optimizer, loader = accelerator.prepare(*parts)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch))
            optimizer.step()


@pytest.mark.slow
def test_accelerate_steps_only_when_it_has_accumulated(tmp_path):
    assert timed(tmp_path, accelerated)[0]["steps"] == 3


def without_backward():
    import toy

    optimizer = torch.optim.SGD((model := toy.Model(lambda: sleep(0.005))).parameters())
    for batch in toy.loader(5):
        torch.autograd.grad(model(batch), list(model.parameters()))
        optimizer.step()


def test_the_model_is_found_with_no_backward_call(tmp_path):
    assert seconds(timed(tmp_path, without_backward)[0])["forward"] >= 0.02


def test_a_probe_that_was_copied_to_an_untimed_process_only_passes_calls_on():
    framework = Framework(object, object, object, bool, bool, find_model=lambda: None)
    assert probes.wrap(abs, Tracker.begin_forward, pickle.loads(pickle.dumps(framework)))(-1) == 1


def freed():
    gc.disable()
    model, temporary = nn.Linear(1, 1), torch.ones(1)
    optimizer, reference = torch.optim.SGD(model.parameters()), weakref.ref(temporary)
    model(torch.ones(1)).backward()
    optimizer.step()
    del temporary
    return reference() is None


def test_looking_for_the_model_keeps_nothing_alive(tmp_path):
    assert timed(tmp_path, freed)[1] is True


def exported():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2)) for _ in range(20)))
    optimizer, x = torch.optim.SGD(model.parameters()), torch.ones(1, 2)
    for _ in range(3):
        model(x).sum().backward()
        optimizer.step()
    twins = pickle.loads(pickle.dumps(model)), copy.deepcopy(model), torch.fx.symbolic_trace(model)
    twins += (torch.export.export(model, (x,)).module(),)
    return all(torch.equal(twin(x), model(x)) for twin in twins)


@pytest.mark.slow
def test_a_timed_model_still_pickles_and_exports(tmp_path):
    found, is_same = timed(tmp_path, exported)
    assert (is_same, found["steps"]) == (True, 3)


def hugging_face(folder):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    class Texts(list):
        def __getitem__(self, index):
            if len(self) == 8:  # the evaluation set
                sleep(0.01)
            return super().__getitem__(index)

    row = {"input_ids": [1] * 8, "attention_mask": [1] * 5 + [0] * 3, "labels": [1] * 8}
    settings = TrainingArguments(
        folder,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        use_cpu=True,
    )
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9))
    Trainer(model, settings, None, Texts([row] * 24), Texts([row] * 8)).train()


def lightning(folder):
    import lightning
    import toy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = toy.Model()

        def training_step(self, batch):
            return self.inner(batch)

        def validation_step(self, batch):
            return self.inner(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(
        max_epochs=2, accumulate_grad_batches=2, default_root_dir=folder, accelerator="cpu"
    )
    trainer.fit(Module(), DataLoader(toy.Rows(24, 0), 2), toy.loader(8, 0.01))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "tokens"),
    [(hugging_face, 48 * 5), (lightning, None)],
    ids=["hugging_face", "lightning"],
)
def test_trainers(tmp_path, program, tokens):
    found, _ = timed(tmp_path, program, str(tmp_path / "work"))
    spent, rates = seconds(found), found["rates"]
    assert (found["steps"], rates["samples"]["total"]) == (12, 48)
    assert (rates["tokens"] and rates["tokens"]["total"]) == tokens
    assert spent["evaluation"] == pytest.approx(0.16, abs=0.025)
    assert spent["fetch"] < 0.01
    assert all(spent[name] > 0 for name in ("forward", "backward", "optimizer", "checkpoint"))


@pytest.mark.parametrize("phase", ["fetch", "backward", "other"])
def test_ranks_that_the_script_forks(tmp_path, phase):
    found, _ = timed(tmp_path, script, "straggler", has_ranks=True, SLOW=phase)
    assert_rank_1_straggles(found, phase)


def hold_back_rank_1(rank, address, has_gradients):
    torch.distributed.init_process_group("gloo", address, rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    optimizer, end_gradients = torch.optim.SGD(model.parameters()), Tracker._end_gradients
    Tracker._end_gradients = lambda self: (end_gradients(self), has_gradients.set())
    loss = model(torch.ones(2)).sum()
    if rank == 1:
        assert has_gradients.wait(200)
    loss.backward()
    optimizer.step()
    torch.distributed.destroy_process_group()


def two_ranks(address):
    arguments = address, multiprocessing.get_context("fork").Event()
    torch.multiprocessing.start_processes(hold_back_rank_1, arguments, 2, start_method="fork")


def test_a_ranks_own_backward_ends_before_ddp_waits_for_the_others(tmp_path):
    """Rank 1 starts its backward pass only after the timer has seen the end of rank 0's."""
    found, _ = timed(tmp_path, two_ranks, f"file://{tmp_path}/store")
    assert (found["steps"], found["ranks"]) == (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", [[], ["torchrun", "--standalone", "--nproc-per-node=2"]], ids=["spawn", "torchrun"]
)
def test_ranks_that_start_afresh(tmp_path, launcher):
    line = "run", "--out", tmp_path, *launcher, FAULTS / "straggler.py"
    done = command(*line, START="spawn", PYTHONPATH=SIMULATED_SITE)
    assert "straggler, rank 1" in done.stderr
    assert_rank_1_straggles(report(tmp_path), "forward")
