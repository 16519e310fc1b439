"""Real optimizers on real ranks, against their unsharded and their uninterrupted runs."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from torch_optim_patch._trial.optimizers import OptimizerSpec
from torch_optim_patch._trial.training import Trial, update_error

from .batch import Batch
from .meshes import ByColumns, OnTwoByTwo

UNEVEN = ((101, 256), (67, 130), (101,), (1, 64))
OFF_GRID = (*UNEVEN, (66, 384), (1, 4096))
SMALL = ((13, 50), (12, 15), (101,), (2,), (1, 64))  # for Triton's interpreter
EXACT, FULL, BYTE, NIBBLE = (0, 0), (1e-4, 1e-4), (0.035, 0.02), (0.4, 0.4)


class Case(NamedTuple):
    trial: Trial
    step: float
    reshard: float


def case(name, limits=EXACT, shapes=UNEVEN, dtype=torch.float32, gather=False, **arguments):
    return Case(
        Trial(OptimizerSpec(name, {"lr": 0.01, **arguments}, gather=gather), shapes, dtype), *limits
    )


def flash(name, limits=BYTE, dtype=torch.bfloat16, **arguments):
    return case(f"flashoptim:{name}", limits, SMALL, dtype, **arguments)


def prodigy(**arguments):
    return case("prodigyopt:Prodigy", FULL, lr=1.0, d0=1e-3, **arguments)


def custom(name, limits=FULL, **options):
    return case(f"tests.custom_optimizers:{name}", limits, **options)


TORCH = "Adadelta Adagrad Adam Adamax ASGD NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905
CASES = {
    **{name: case(f"torch.optim:{name}", FULL) for name in TORCH},
    "AdamW": case("torch.optim:AdamW", FULL, amsgrad=True),
    "AdamW, foreach": case("torch.optim:AdamW", FULL, foreach=True),
    "AdamW, fused": case("torch.optim:AdamW", FULL, fused=True),
    "NAdam, bfloat16": case("torch.optim:NAdam", BYTE, dtype=torch.bfloat16),
    "momentum": case("torch.optim:SGD", FULL, momentum=0.9, dampening=0.5),
    "Adafactor": case("torch.optim:Adafactor"),
    "Muon": case("torch.optim:Muon", shapes=[it for it in UNEVEN if len(it) == 2]),
    "Prodigy": prodigy(),
    "Prodigy, sliced": prodigy(slice_p=11),
    "Prodigy, gathered": prodigy(gather=True),
    "schedulefree": case("schedulefree:AdamWScheduleFree", FULL),
    "schedulefree, gathered": case("schedulefree:AdamWScheduleFree", gather=True),
    "FlashAdamW": flash("FlashAdamW"),
    "FlashAdam, 32 bits": flash("FlashAdam", dtype=torch.float16, master_weight_bits=32),
    "FlashLion": flash("FlashLion", (0.2, 0.2)),  # a sign flips now and then
    "FlashSGD": flash("FlashSGD", momentum=0.9),
    "FlashSGDW, no momentum": flash("FlashSGDW", EXACT),
    "FlashAdamW, unquantized": flash("FlashAdamW", EXACT, quantize=False),
    "FlashAdamW, gathered": flash("FlashAdamW", EXACT, gather=True),
    "torchao 8-bit": case("torchao.optim:AdamW8bit", BYTE, OFF_GRID),
    "torchao 4-bit": case("torchao.optim:AdamW4bit", NIBBLE, (*OFF_GRID, (128, 33))),
    "torchao fp8": case("torchao.optim:AdamWFp8", BYTE, OFF_GRID),
    "torchao 4-bit, gathered": case("torchao.optim:AdamW4bit", EXACT, OFF_GRID, gather=True),
    "bitsandbytes": case("bitsandbytes.optim:AdamW8bit", BYTE, OFF_GRID),
    "bitsandbytes, aligned": case("bitsandbytes.optim:AdamW8bit", EXACT, [(19, 256), (8, 512)]),
    "bitsandbytes, 32-bit": case("bitsandbytes.optim:AdamW", FULL),
    "bitsandbytes, one moment": case("bitsandbytes.optim:SGD8bit", BYTE, momentum=0.9),
    "bitsandbytes, AdEMAMix": case("bitsandbytes.optim:AdEMAMix8bit", BYTE),
    "bitsandbytes, LAMB": case("bitsandbytes.optim:LAMB", gather=True),
    **{
        it: custom(it) for it in ["Lion", "AssignsData", "PlainState", "CountsEverywhere", "Nested"]
    },
    **{it: custom(it, EXACT, gather=True) for it in ["Lamb", "ClipsRarely", "NormalizedAdam"]},
    "registered adapter": custom("Int8Momentum", BYTE),
}
ALL_FORMS = ["AdamW", "SGD", "Prodigy", "Adafactor", "FlashAdamW", "torchao 4-bit", "torchao fp8"]
ALL_FORMS += ["bitsandbytes", "CountsEverywhere", "Nested"]
RUNS = [(name, "sharded") for name in CASES]
RUNS += [
    (name, form) for form in ["async", "flattened", "full", "full everywhere"] for name in ALL_FORMS
]


def unsharded(trial):
    stock = replace(trial.make_optimizer, patched=False)
    return Trial(stock, trial.shapes, trial.dtype).run_unsharded()


def save_all(world_size, trials, root):
    for name in trials:
        (root / name).mkdir()
    calls = {it: (trial.train_and_save, root / it, form) for it, (trial, form) in trials.items()}
    return Batch(world_size, calls)


def resume_all(world_size, trials, root):
    calls = {it: (trial.resume, root / it, form) for it, (trial, form) in trials.items()}
    return Batch(world_size, calls)


@pytest.fixture(scope="module")
def two_to_three(tmp_path_factory):
    trials = {f"{name} {form}": (CASES[name].trial, form) for name, form in RUNS}
    root = tmp_path_factory.mktemp("checkpoints")
    references = Batch(1, {name: (unsharded, it.trial) for name, it in CASES.items()})
    saves = save_all(2, trials, root)
    return references, saves, resume_all(2, trials, root), resume_all(3, trials, root)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("name", "form"), RUNS)
def test_step_resume_and_reshard(two_to_three, name, form):
    references, *runs = two_to_three
    (start, expected), resumed, resharded = (it[f"{name} {form}"] for it in runs)
    assert update_error(*references[name], expected) <= CASES[name].step
    assert resumed == expected
    assert update_error(start, expected, resharded) <= CASES[name].reshard


ON_MESHES = ["AdamW", "Adafactor", "Prodigy, sliced", "schedulefree", "FlashAdamW"]
ON_MESHES += ["torchao 4-bit", "bitsandbytes", "Lamb"]
MESHES = {
    "hsdp": lambda *it: OnTwoByTwo(*it),
    "fsdp over rows": lambda *it: OnTwoByTwo(*it, tp_dim=0),
    "fsdp over columns": lambda *it: OnTwoByTwo(*it, tp_dim=1),
    "uneven columns": ByColumns,
}


def on_mesh(name, mesh):
    trial = CASES[name].trial
    shapes = [(12, 30), (20, 14)] if "Flash" in name else [(36, 256), (128, 34), (4, 6)]
    return MESHES[mesh](trial.make_optimizer, shapes, trial.dtype)


@pytest.fixture(scope="module")
def four_to_three(tmp_path_factory):
    trials = {f"{it} {mesh}": (on_mesh(it, mesh), "sharded") for it in ON_MESHES for mesh in MESHES}
    plain = {
        key: (Trial(it.make_optimizer, it.shapes, it.dtype), form)
        for key, (it, form) in trials.items()
    }
    root = tmp_path_factory.mktemp("checkpoints")
    references = Batch(1, {name: (unsharded, on_mesh(name, "hsdp")) for name in ON_MESHES})
    saves = save_all(4, trials, root)
    return references, saves, resume_all(4, trials, root), resume_all(3, plain, root)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("name", ON_MESHES)
def test_other_meshes(four_to_three, name, mesh):
    references, *runs = four_to_three
    (start, expected), resumed, resharded = (it[f"{name} {mesh}"] for it in runs)
    assert update_error(*references[name], expected) <= CASES[name].step
    assert resumed == expected
    assert update_error(start, expected, resharded) <= CASES[name].reshard
