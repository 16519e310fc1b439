"""The `check` command, which tries an optimizer on CPU ranks with and without the patch."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from math import inf, isfinite
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten
from typing import Any

import torch
from rich.console import RenderableType

from torch_optim_patch import _loader
from torch_optim_patch._cli import shell
from torch_optim_patch._cli.metadata import Checkpoint
from torch_optim_patch._cli.options import Shape
from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._state.scales_format import SCALES
from torch_optim_patch._swap.plan import Gather
from torch_optim_patch._trial.launch import RankError
from torch_optim_patch._trial.optimizers import OptimizerSpec
from torch_optim_patch._trial.ranks import run_ranks
from torch_optim_patch._trial.training import Trial, Weights, update_error

STAGES = ("step", "save", "resume", "reshard", "full")

# The errors that rounding can explain: with 8-bit state or 16-bit weights, and otherwise.
_LOW_PRECISION_TOLERANCE, _TOLERANCE = 0.035, 1e-4
_MAX_FAILURE_LENGTH = 400


def model_shapes(factory: str) -> list[Shape]:
    """Return the shapes of the trainable parameters of the model that `factory` builds."""
    try:
        with redirect_stdout(sys.stderr):  # standard output is for the result
            found = _loader.load(factory)
            with torch.device("meta"):
                model = found if isinstance(found, torch.nn.Module) else found()
    except SystemExit as stop:
        raise ValueError(f"cannot build {factory}: it called sys.exit({stop.code!r})") from None
    except Exception as error:
        raise ValueError(f"cannot build {factory}: {type(error).__name__}: {error}") from None
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"{factory} returned a {type(model).__name__}, and not a torch.nn.Module")
    shapes = [tuple(p.shape) for p in model.parameters() if p.requires_grad and p.numel()]
    if not shapes:
        raise ValueError(f"the model of {factory} has no trainable parameter")
    return shapes


def run(
    spec: OptimizerSpec,
    shapes: Sequence[Shape],
    dtype: str,
    world_sizes: tuple[int, int],
    announce: Callable[[str], None],
) -> dict[str, Any]:
    """Run every stage without and with the patch, and return the command's JSON result."""
    unpatched = Trial(replace(spec, patched=False), shapes, getattr(torch, dtype))
    announce("Training unsharded")
    try:
        start, expected = run_ranks(1, unpatched.run_unsharded)
    except RankError as error:
        raise ValueError(f"{spec.name} does not run even unsharded: {error}") from None
    if start == expected:
        raise ValueError(f"{spec.name} changed no weight. Give it a larger --arg lr=...")

    result: dict[str, Any] = {"optimizer": spec.name, "shapes": shapes, "dtype": dtype}
    result |= {"world_sizes": world_sizes, "gather": spec.gather}
    patched = replace(unpatched, make_optimizer=spec)
    for name, trial in ("unpatched", unpatched), ("patched", patched):
        announce(f"Trying the {name} optimizer")
        with TemporaryDirectory() as folder:
            stages = _Stages(trial, Path(folder))
            result[name] = stages.run(start, expected, *world_sizes)
            # The patched trial runs last, and its checkpoint's keys show the state's precision.
            tolerance = stages.tolerance()
    for row in result["unpatched"], result["patched"]:
        for stage, cell in row.items():
            limit = 0 if stage == "resume" else tolerance
            cell["ok"] = cell["failure"] is None and (cell["error"] or 0) <= limit
    announce("Finding the cheapest mode")
    try:
        result["cheapest_gather"] = run_ranks(world_sizes[0], _cheapest_mode, unpatched, spec)
    except RankError:
        result["cheapest_gather"] = None
    result["tolerance"] = tolerance if isfinite(tolerance) else None
    return result


def _cheapest_mode(trial: Trial, spec: OptimizerSpec) -> Gather | None:
    """Return the first mode in which the optimizer takes a step, or None if there is none."""
    modes: tuple[Gather, ...] = False, "owner", True
    for mode in modes:
        attempt = replace(trial, make_optimizer=replace(spec, gather=mode))
        with suppress(OptimizerStateError):
            attempt.train(*attempt.build(seed=0), range(1))
            return mode
    return None


class _Stages:
    """Runs the stages of one trial, and records each one's error or failure."""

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
        """Return the error that rounding can explain, at the precision of weights and state."""
        keys = Checkpoint(self._folder).items if self._cells["save"]["failure"] is None else {}
        if any(key.endswith("::dynamic4") for key in keys):
            return inf
        is_coarse = self._trial.dtype.itemsize < 4 or any(key.endswith(SCALES) for key in keys)
        return _LOW_PRECISION_TOLERANCE if is_coarse else _TOLERANCE

    def _try(self, stage: str, ranks: int, *call: Any, against: Any = None) -> Any:
        cell: dict[str, Any] = {"error": None, "failure": None}
        self._cells[stage], weights = cell, None
        try:
            weights = run_ranks(ranks, *call)
        except RankError as failure:
            if str(failure).startswith("SystemExit"):  # the trial was stopped, and has no result
                raise ValueError(f"the optimizer called sys.exit in the {stage} stage") from None
            # A checkpoint's exception holds each rank's traceback, which ends with the cause.
            lines = str(failure).strip().splitlines()
            cell["failure"] = lines[-1] if "Traceback" in str(failure) else " ".join(lines)
        if weights and against:
            error = update_error(against[0], against[1], weights)
            if isfinite(error):
                cell["error"] = error
            else:
                cell["failure"] = "the weights are not finite"
        return weights


def format_cell(cell: dict[str, Any]) -> str:
    """Return the table's text for one stage."""
    failure, error = cell["failure"], cell["error"]
    if failure == "not reached":
        return "-"
    if failure is not None:
        return "refused" if failure.startswith("OptimizerStateError") else "fails"
    if error is None:
        return "ok"
    if error == 0:
        return "exact"
    return f"{error:.2g}" if cell["ok"] else f"WRONG {error:.2g}"


def render(result: dict[str, Any]) -> Iterator[RenderableType]:
    first, second = result["world_sizes"]
    label = {False: "yes", True: "gather", "owner": "owner"}[result["gather"]]
    rows = {"no": result["unpatched"], label: result["patched"]}
    yield shell.table(
        f"{shell.escape(result['optimizer'])} under FSDP2, from {first} ranks to {second}",
        ["patched", *STAGES],
        ([name, *map(format_cell, row.values())] for name, row in rows.items()),
    )
    shapes = ", ".join("x".join(map(str, shape)) for shape in result["shapes"])
    yield f"Shapes: {shapes}, in {result['dtype']}."
    yield "A number is the worst parameter's relative distance from the expected update."
    if (cheapest := result.get("cheapest_gather")) not in (None, result["gather"]):
        argument = {False: "", True: ", gather=True", "owner": ', gather="owner"'}[cheapest]
        yield f"The cheapest mode that is right is patch(optimizer{argument})."
    for name in "unpatched", "patched":
        shown = {None, "not reached"}
        for stage, cell in result[name].items():
            if (failure := cell["failure"]) not in shown:
                shown.add(failure)
                yield f"{name.capitalize()}, {stage}: {shorten(failure, _MAX_FAILURE_LENGTH)}"
