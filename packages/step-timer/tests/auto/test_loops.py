"""Unedited programs, in each framework. Simulated sleeps stand for work in a known phase."""

import gc
import os
import pickle
import sys
import threading
import traceback
from queue import Queue

import pytest

from ..support.clock import FULL_COLLECTION_SECONDS, TICK, sleep
from ..support.programs import script, seconds, timed

# A script of examples/faults, its finding's kind, its steps, and the seconds that it plants.
each_fault = pytest.mark.parametrize(
    ("name", "kind", "steps", "planted"),
    [
        pytest.param("slow_input", "input", 40, 40 * 0.025, id="slow_input"),
        pytest.param("checkpoint", "checkpoint", 80, 4 * 0.25, id="checkpoint"),
        pytest.param("evaluation", "evaluation", 40, 4 * 10 * 0.025, id="evaluation"),
        pytest.param("slow_down", "slowdown", 100, 0.00025 * sum(range(100)), id="slow_down"),
        pytest.param("stall", "stall", 100, 6 * 0.15, id="stall"),
        pytest.param(
            "garbage", "gc", 150, 15 * FULL_COLLECTION_SECONDS, id="garbage", marks=pytest.mark.slow
        ),
        pytest.param(
            "recompilation", "compile", 70, 6 * 0.15, id="recompilation", marks=pytest.mark.slow
        ),
    ],
)


@pytest.fixture
def run(framework_name, tmp_path):
    return lambda *args, **more: timed(tmp_path, *args, framework=framework_name, **more)


@each_fault
def test_a_planted_fault_is_the_only_finding(run, name, kind, steps, planted):
    report, _ = run(script, name)
    (finding,) = report["findings"]
    assert (finding["kind"], report["steps"]) == (kind, steps)
    assert finding["seconds"] == pytest.approx(planted, rel=0.03)
    assert sum(seconds(report).values()) == pytest.approx(report["wall_s"])


@pytest.mark.slow
@each_fault
def test_a_healthy_control_has_no_finding(run, name, kind, steps, planted):
    report, _ = run(script, name, FAULT="0")
    assert (report["findings"], report["steps"]) == ([], steps)


def padded_text():
    """A model, and a batch for it with 20 real tokens in each row of 32."""
    import toy

    ids = toy.framework.ones([4, 32], dtype=toy.framework.int64)
    mask = (ids.cumsum(1) <= 20).to(ids.dtype)

    class Model(toy.Model):
        def forward(self, input_ids, attention_mask):
            return super().forward(toy.framework.ones([1, toy.WIDTH]))

    return Model(), ids, mask


def language_model():
    import toy

    model, ids, mask = padded_text()

    class Texts(toy.Dataset):
        def __len__(self):
            return 4 * 8 * 5

        def __getitem__(self, _):
            return {"input_ids": ids[0].numpy(), "attention_mask": mask[0].numpy()}

    optimizer = toy.optimizer_for(model)
    for count, batch in enumerate(toy.DataLoader(Texts(), batch_size=4), 1):
        model(**batch).backward()
        if count % 8 == 0:
            toy.update(optimizer)
    with toy.framework.no_grad():
        for batch in toy.DataLoader(Texts(), batch_size=4):
            model(**batch)


def test_micro_batches_add_up_and_padding_and_evaluation_do_not_count(run):
    rates = run(language_model)[0]["rates"]
    totals = {name: rate["total"] for name, rate in rates.items()}
    assert totals == {"steps": 5, "samples": 160, "tokens": 40 * 80, "padded_tokens": 40 * 128}


def loop(style):
    """20 updates, with 10 ms in each forward pass."""
    import toy

    model, teacher = toy.Model(), toy.Model(lambda: sleep(0.01))
    layer = model.second.forward
    model.second.forward = lambda x: sleep(0.01) or layer(x)
    gc.freeze()
    optimizers = [toy.optimizer_for(model)]
    if style == "two optimizers":
        optimizers = [toy.optimizer_for(model.first), toy.optimizer_for(model.second)]
    if style == "subclass":

        class Loud(type(optimizers[0])):
            def step(self):
                super().step()

        optimizers[0].__class__ = Loud
    if style == "left in eval mode":
        model.eval()
    teacher.eval()
    batches = [toy.framework.ones([4, toy.WIDTH])] * 20 if "no loader" in style else toy.loader(20)
    if style == "prefetched":
        queue, loader = Queue(), toy.loader(20, 0.005)
        threading.Thread(target=lambda: [*map(queue.put, loader)]).start()
        batches = (queue.get() for _ in range(20))
    for step, batch in enumerate(batches):
        if style == "teacher":
            with toy.framework.no_grad():
                teacher(batch)
        (model.forward if style == "forward by name" else model)(batch).backward()
        for optimizer in optimizers:
            toy.update(optimizer)
        if style == "no loader, evaluating" and step % 10 == 5:
            model.eval()
            with toy.framework.no_grad():
                for _ in range(5):
                    model(batch)
                    sleep(0.01)
            model.train()


@pytest.mark.slow
@pytest.mark.parametrize(
    "style",
    [
        "two optimizers",
        "subclass",
        "left in eval mode",
        "no loader",
        "prefetched",
        "teacher",
        "forward by name",
        "no loader, evaluating",
    ],
)
def test_styles_of_loop(run, style):
    report, _ = run(loop, style)
    spent = seconds(report)
    assert report["steps"] == 20
    forward = 0.4 if style == "teacher" else 0.2
    # The first call comes before the model is found, so it may count as start-up.
    assert forward - 0.01 < spent["forward"] < forward + 0.01
    assert spent["evaluation"] == pytest.approx(0.2 if "evaluating" in style else 0, rel=0.02)
    assert ("fetch" in spent) == ("no loader" not in style and style != "prefetched")


def evaluating(style):
    """12 updates, on a batch each. A batch for evaluation takes 10 ms to load."""
    import toy

    model, teacher = toy.Model(), toy.Model(lambda: sleep(0.0025))
    optimizer = toy.optimizer_for(model)
    extra = iter(toy.loader(20))
    if style == "trained in eval mode":
        model.eval()
    for _ in range(3):
        if style == "no sign":
            for batch in toy.loader(3, 0.01):
                model(batch)
        for batch in toy.loader(4):
            if style == "train() after the fetch":
                model.train()
            with toy.framework.no_grad():
                for _ in range({"generating": 4, "teacher": 1}.get(style, 0)):
                    teacher(batch)
            loss = model(next(extra) if style == "teacher" else batch)
            if style == "trained in eval mode":
                next(extra)
            loss.backward()
            toy.update(optimizer)
        if style == "train() after the fetch":
            model.eval()
            for batch in toy.loader(3, 0.01):
                model(batch)
        if style == "unseen calls":
            model.eval()
            sleep(0.03)
            model.train()
    return len(batch)


@pytest.mark.parametrize(
    ("style", "batches", "evaluation_seconds"),
    [
        ("no sign", 12, 0.09),
        ("train() after the fetch", 12, 0.09),
        ("unseen calls", 12, 0.09),
        ("trained in eval mode", 24, 0),
    ],
)
def test_evaluation_takes_its_own_batches_and_no_others(run, style, batches, evaluation_seconds):
    report, size = run(evaluating, style)
    spent = seconds(report)["evaluation"]
    assert (report["steps"], report["rates"]["samples"]["total"]) == (12, batches * size)
    assert spent == pytest.approx(evaluation_seconds, rel=0.05)


def test_generating_from_the_training_batches_is_no_evaluation(run):
    report, size = run(evaluating, "generating")
    spent = seconds(report)
    assert (report["rates"]["samples"]["total"], spent["evaluation"]) == (12 * size, 0)
    assert spent["generation"] == pytest.approx(0.12, rel=0.05)


def test_a_teacher_between_two_loaders_is_training(run):
    report, size = run(evaluating, "teacher")
    assert report["rates"]["samples"]["total"] == 24 * size


def long_evaluation():
    import toy

    optimizer, batch = toy.optimizer_for(model := toy.Model()), next(iter(toy.loader(1)))
    for _ in range(2):
        model(batch).backward()
        toy.update(optimizer)
    for _ in toy.DataLoader(toy.Rows(1500, 0), batch_size=1):
        model(batch)


@pytest.mark.slow
def test_evaluation_with_no_sign_may_be_of_any_length(run):
    report, _ = run(long_evaluation)
    assert seconds(report)["evaluation"] >= 4 * 1500 * TICK


def masked_in_the_call(has_loader):
    import toy

    model, ids, mask = padded_text()

    class Pairs(toy.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, _):
            return ids[0].numpy(), mask[0].numpy()

    optimizer = toy.optimizer_for(model)
    for x, keep in toy.DataLoader(Pairs(), batch_size=4) if has_loader else [(ids, mask)] * 5:
        model(x, attention_mask=keep).backward()
        toy.update(optimizer)


@pytest.mark.parametrize("has_loader", [True, False])
def test_a_mask_that_only_the_call_names(run, has_loader):
    rates = run(masked_in_the_call, has_loader)[0]["rates"]
    real, padded = (rates[name]["steady_per_s"] for name in ("tokens", "padded_tokens"))
    assert real / padded == pytest.approx(80 / 128)


def raising():
    import toy

    optimizer = toy.optimizer_for(model := toy.Model())
    for batch in toy.loader(2):
        model(batch).backward()
        toy.update(optimizer)
    assert pickle.loads(pickle.dumps(os._exit)) is os._exit
    with pytest.raises(TypeError) as caught:
        model()
    return [frame.filename for frame in traceback.extract_tb(caught.tb)]


def test_a_traceback_has_no_frame_of_the_timer(run):
    assert not [name for name in run(raising)[1] if f"_auto{os.sep}" in name]


def failing():
    import toy

    from step_timer._auto import tracker

    optimizer = toy.optimizer_for(model := toy.Model())
    for step, batch in enumerate(toy.loader(6)):
        if step == 3:
            tracker.count = None
        model(batch).backward()
        toy.update(optimizer)
    raise SystemExit(f"finished {step}, and {sys.stderr.getvalue()}")


def test_a_fault_in_the_timer_stops_only_the_timer(run):
    with pytest.raises(SystemExit, match="finished 5, and step-timer: stopped timing"):
        run(failing)
