"""The `demo` command, which resumes a run with uneven shards, and divides Muon's work."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from math import isfinite
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten
from typing import Any

import torch
from rich.console import RenderableType

from torch_optim_patch._cli import shell
from torch_optim_patch._patch import enable, patch
from torch_optim_patch._trial.costs import StepCosts, state_bytes
from torch_optim_patch._trial.launch import RankError
from torch_optim_patch._trial.optimizers import flashoptim_on_cpu, stand_in
from torch_optim_patch._trial.ranks import run_ranks
from torch_optim_patch._trial.training import Trial, update_error

SHAPES = [(37, 50), (12, 15), (101,), (1, 64)]  # the last leaves some shards empty
SAVE_ON, RESUME_ON = 2, (2, 3)

_MUON_SHAPES = [(64, 64)] * 8

_UNQUANTIZED = partial(flashoptim_on_cpu, quantize=False, master_weight_bits=None)
_FLASHOPTIM = {
    "float32": (_UNQUANTIZED, torch.float32),
    "8-bit (default)": (partial(flashoptim_on_cpu), torch.bfloat16),
}
_STAND_IN = {"float32": (partial(stand_in), torch.float32)}


def run(announce: Callable[[str], None]) -> dict[str, Any]:
    has_flashoptim = bool(find_spec("flashoptim") and find_spec("triton"))
    trials = []
    for state, (make, dtype) in (_FLASHOPTIM if has_flashoptim else _STAND_IN).items():
        for patched in False, True:
            announce(f"Training with {state} state, {'with' if patched else 'without'} the patch")
            trial = Trial(partial(make, patched=patched), SHAPES, dtype)
            trials.append({"state": state, "patched": patched, **_measure(trial)})
    return {
        "optimizer": "FlashAdamW" if has_flashoptim else "ShardLocalMomentum",
        "flashoptim": has_flashoptim,
        "shapes": SHAPES,
        "saved_on": SAVE_ON,
        "trials": trials,
        "owners": _compare_owners(announce) if hasattr(torch.optim, "Muon") else [],
    }


def _compare_owners(announce: Callable[[str], None]) -> list[dict[str, Any]]:
    announce("Stepping Muon on every rank, and then by owners")
    rows = [run_ranks(SAVE_ON, _step_muon, repeats) for repeats in (True, False)]
    weights = [row.pop("weights") for row in rows]
    return [row | {"same_bits": own == weights[0]} for row, own in zip(rows, weights, strict=True)]


def _step_muon(repeats: bool) -> dict[str, Any]:
    """Return this rank's costs for one step."""
    enable()
    trial = Trial(torch.optim.Muon, _MUON_SHAPES)
    model, optimizer = trial.build(seed=0)
    if repeats:
        patch(optimizer, gather=True)
    trial.train(model, optimizer, range(1))
    model(1).backward()
    with StepCosts() as costs:
        optimizer.step()
    return {
        "call": "patch(optimizer, gather=True)" if repeats else "enable()",
        "flops": costs.flops,
        "state_bytes": state_bytes(optimizer),
        "collectives": costs.collectives,
        "weights": trial.train(model, optimizer, range(0)),
    }


def _measure(trial: Trial) -> dict[str, Any]:
    errors: dict[str, float | None] = {}
    with TemporaryDirectory() as folder:
        try:
            start, expected = run_ranks(SAVE_ON, trial.train_and_save, Path(folder))
            for ranks in RESUME_ON:
                error = update_error(start, expected, run_ranks(ranks, trial.resume, Path(folder)))
                errors[str(ranks)] = error if isfinite(error) else None
        except RankError as failure:
            return {"error_by_ranks": errors, "failure": str(failure)}
    return {"error_by_ranks": errors, "failure": None}


def render(result: dict[str, Any]) -> Iterator[RenderableType]:
    def cell(error: float | None) -> str:
        if error is None:
            return "fails"
        return "exact" if error == 0 else f"error {error:.3f}"

    if result["owners"]:
        yield shell.table(
            f"A step of Muon on one of {result['saved_on']} ranks",
            ["call", ">MFLOP", ">state, KB", ">collectives", "weights"],
            (
                [
                    row["call"],
                    f"{row['flops'] / 1e6:.0f}",
                    f"{row['state_bytes'] / 1e3:.0f}",
                    row["collectives"],
                    "same bits" if row["same_bits"] else "DIFFERENT",
                ]
                for row in result["owners"]
            ),
        )
    yield shell.table(
        f"{result['optimizer']} under FSDP2, uneven shards, saved on {result['saved_on']} ranks",
        ["state", "patched", *(f"resumed on {ranks}" for ranks in RESUME_ON)],
        (
            [trial["state"], "yes" if trial["patched"] else "no"]
            + [cell(trial["error_by_ranks"].get(str(ranks))) for ranks in RESUME_ON]
            for trial in result["trials"]
        ),
    )
    yield "Error is the worst parameter's relative distance from the uninterrupted run's update."
    for failure in dict.fromkeys(trial["failure"] for trial in result["trials"]):
        if failure:
            yield f"Failure: {shorten(failure, 200)}"
    if not result["flashoptim"]:
        yield (
            "That optimizer is a stand-in that keeps its state as flashoptim does. "
            "Install flashoptim 0.1.4 to see the real one, with quantized state."
        )
