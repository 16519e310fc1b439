"""Real optimizers on real ranks, against their unsharded and their uninterrupted runs."""

from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import pytest
import torch

from torch_optim_patch._trial.optimizers import OptimizerSpec
from torch_optim_patch._trial.training import Trial, update_error

from .meshes import ByColumns, OnTwoByTwo
from .trials import quick_only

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
    "Muon": case("torch.optim:Muon", shapes=[shape for shape in UNEVEN if len(shape) == 2]),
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
        name: custom(name)
        for name in ["Lion", "AssignsData", "PlainState", "CountsEverywhere", "Nested"]
    },
    **{
        name: custom(name, EXACT, gather=True) for name in ["Lamb", "ClipsRarely", "NormalizedAdam"]
    },
    "registered adapter": custom("Int8Momentum", BYTE),
}
ALL_FORMS = ["AdamW", "SGD", "Prodigy", "Adafactor", "FlashAdamW", "torchao 4-bit", "torchao fp8"]
ALL_FORMS += ["bitsandbytes", "CountsEverywhere", "Nested"]
QUICK = ["bitsandbytes"]


@pytest.fixture(scope="module")
def reference(ranks):
    """Return a function that trains a case unpatched and unsharded, once for each set of shapes."""

    @cache
    def run(name, shapes):
        trial = CASES[name].trial
        unpatched = replace(trial.make_optimizer, patched=False)
        return ranks(1, Trial(unpatched, shapes, trial.dtype).run_unsharded)

    return lambda name, trial: run(name, tuple(trial.shapes))


@pytest.fixture
def check_case(reference, ranks, other_ranks, tmp_path):
    """Return a function that steps and saves a trial, resumes it, and reshards it to 3 ranks."""

    def check(name, trial, world_size, form):
        start, expected = ranks(world_size, trial.train_and_save, tmp_path, form)
        assert update_error(*reference(name, trial), expected) <= CASES[name].step
        assert other_ranks(world_size, trial.resume, tmp_path, form) == expected
        under_fsdp = Trial(trial.make_optimizer, trial.shapes, trial.dtype)
        resharded = other_ranks(3, under_fsdp.resume, tmp_path, form)
        assert update_error(start, expected, resharded) <= CASES[name].reshard

    return check


@pytest.mark.parametrize("name", quick_only(QUICK, list(CASES)))
def test_step_resume_and_reshard(check_case, name):
    check_case(name, CASES[name].trial, world_size=2, form="sharded")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["async", "flattened", "full", "full everywhere"])
@pytest.mark.parametrize("name", ALL_FORMS)
def test_other_forms_of_checkpoint(check_case, name, form):
    check_case(name, CASES[name].trial, world_size=2, form=form)


ON_MESHES = ["AdamW", "Adafactor", "Prodigy, sliced", "schedulefree", "FlashAdamW"]
ON_MESHES += ["torchao 4-bit", "bitsandbytes", "Lamb"]
MESHES = {
    "hsdp": OnTwoByTwo,
    "fsdp over rows": partial(OnTwoByTwo, tp_dim=0),
    "fsdp over columns": partial(OnTwoByTwo, tp_dim=1),
    "uneven columns": ByColumns,
}


def on_mesh(name, mesh):
    trial = CASES[name].trial
    shapes = [(12, 30), (20, 14)] if "Flash" in name else [(36, 256), (128, 34), (4, 6)]
    return MESHES[mesh](trial.make_optimizer, shapes, trial.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("name", ON_MESHES)
def test_other_meshes(check_case, name, mesh):
    check_case(name, on_mesh(name, mesh), world_size=4, form="sharded")
