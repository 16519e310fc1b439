"""Tries an optimizer on CPU ranks, with and without the patch."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from math import inf, isfinite
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten
from typing import Any

import torch
from rich.console import RenderableType

from torch_optim_patch._cli import shell
from torch_optim_patch._cli.metadata import Checkpoint
from torch_optim_patch._cli.options import Shape
from torch_optim_patch._state.scales_format import SCALES
from torch_optim_patch._trial.launch import RankError
from torch_optim_patch._trial.names import resolve
from torch_optim_patch._trial.optimizers import OptimizerSpec
from torch_optim_patch._trial.ranks import run_ranks
from torch_optim_patch._trial.training import Trial, Weights, update_error

STAGES = ("step", "save", "resume", "reshard", "full")


def model_shapes(factory: str) -> list[Shape]:
    """Those of the trainable parameters of the model that `MODULE:FUNCTION` builds."""
    try:
        with redirect_stdout(sys.stderr):  # standard output is for the result
            found = resolve(factory)
            with torch.device("meta"):
                model = found if isinstance(found, torch.nn.Module) else found()
    except Exception as error:
        raise ValueError(f"cannot build {factory}: {type(error).__name__}: {error}") from None
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"{factory} gave a {type(model).__name__}, and not a torch.nn.Module")
    if not (
        shapes := [tuple(p.shape) for p in model.parameters() if p.requires_grad and p.numel()]
    ):
        raise ValueError(f"the model of {factory} has no trainable parameter")
    return shapes


def run(
    spec: OptimizerSpec,
    shapes: Sequence[Shape],
    dtype: str,
    world_sizes: tuple[int, int],
    announce: Callable[[str], None],
) -> dict[str, Any]:
    stock = Trial(replace(spec, patched=False), shapes, getattr(torch, dtype))
    announce("Training unsharded")
    try:
        start, expected = run_ranks(1, stock.run_unsharded)
    except RankError as error:
        raise ValueError(f"{spec.name} does not run even unsharded: {error}") from None
    if start == expected:
        raise ValueError(f"{spec.name} changed no weight. Give it a larger --arg lr=...")

    result: dict[str, Any] = {"optimizer": spec.name, "shapes": shapes, "dtype": dtype}
    result |= {"world_sizes": world_sizes, "gather": spec.gather}
    for name, trial in {
        "unpatched": stock,
        "patched": replace(stock, make_optimizer=spec),
    }.items():
        announce(f"Trying it {name}")
        with TemporaryDirectory() as folder:
            stages = _Stages(trial, Path(folder))
            result[name] = stages.run(start, expected, *world_sizes)
            tolerance = stages.tolerance()  # the last is the patched one's, whose keys tell
    for row in result["unpatched"], result["patched"]:
        for stage, cell in row.items():
            limit = 0 if stage == "resume" else tolerance
            cell["ok"] = cell["failure"] is None and (cell["error"] or 0) <= limit
    result["tolerance"] = tolerance if isfinite(tolerance) else None
    return result


class _Stages:
    def __init__(self, trial: Trial, folder: Path) -> None:
        self._trial, self._folder = trial, folder
        self._cells = {stage: {"error": None, "failure": "not reached"} for stage in STAGES}

    def run(self, start: Weights, expected: Weights, first: int, second: int) -> dict[str, Any]:
        trial, folder = self._trial, self._folder
        if self._try("step", first, trial.run, against=(start, expected)):
            if saved := self._try("save", first, trial.train_and_save, folder):
                self._try("resume", first, trial.resume, folder, against=saved)
                self._try("reshard", second, trial.resume, folder, against=saved)
            if saved := self._try("full", first, trial.train_and_save, folder, "full"):
                self._try("full", second, trial.resume, folder, "full", against=saved)
        return self._cells

    def tolerance(self) -> float:
        """What rounding alone can explain, for this precision of the weights and the state."""
        keys = Checkpoint(self._folder).items if self._cells["save"]["failure"] is None else {}
        if any(key.endswith("::dynamic4") for key in keys):
            return inf
        is_coarse = self._trial.dtype.itemsize < 4 or any(key.endswith(SCALES) for key in keys)
        return 0.035 if is_coarse else 1e-4

    def _try(self, stage: str, ranks: int, *call: Any, against: Any = None) -> Any:
        cell: dict[str, Any] = {"error": None, "failure": None}
        self._cells[stage], weights = cell, None
        try:
            weights = run_ranks(ranks, *call)
        except RankError as failure:
            # A checkpoint's exception holds each rank's traceback, which ends with the cause.
            lines = str(failure).strip().splitlines()
            cell["failure"] = lines[-1] if "Traceback" in str(failure) else " ".join(lines)
        if weights and against:
            error = update_error(against[0], against[1], weights)
            cell |= (
                {"error": error} if isfinite(error) else {"failure": "the weights are not finite"}
            )
        return weights


def format_cell(cell: dict[str, Any]) -> str:
    if (failure := cell["failure"]) is not None:
        refused = failure.startswith("OptimizerStateError")
        return "-" if failure == "not reached" else "refused" if refused else "fails"
    if not cell["error"]:
        return "ok" if cell["error"] is None else "exact"
    return f"{cell['error']:.2g}" if cell["ok"] else f"WRONG {cell['error']:.2g}"


def render(result: dict[str, Any]) -> Iterator[RenderableType]:
    first, second = result["world_sizes"]
    rows = {"no": result["unpatched"], "gather" if result["gather"] else "yes": result["patched"]}
    yield shell.table(
        f"{result['optimizer']} under FSDP2, from {first} ranks to {second}",
        ["patched", *STAGES],
        ([name, *map(format_cell, row.values())] for name, row in rows.items()),
    )
    shapes = ", ".join("x".join(map(str, shape)) for shape in result["shapes"])
    yield f"Shapes: {shapes}, in {result['dtype']}."
    yield "A number is the worst parameter's relative distance from the expected update."
    for name in "unpatched", "patched":
        failures = {cell["failure"]: stage for stage, cell in reversed(result[name].items())}
        for failure, stage in reversed(failures.items()):
            if failure not in (None, "not reached"):
                yield f"{name.capitalize()}, {stage}: {shorten(failure, 400)}"
