"""The `inspect` command, which summarizes a checkpoint's optimizer state without loading it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from torch import Tensor

from torch_optim_patch._adapters import flashoptim
from torch_optim_patch._cli import shell
from torch_optim_patch._cli.metadata import Checkpoint
from torch_optim_patch._state import scales_format
from torch_optim_patch._state.fields import is_blank

_PLANNER = "Load it with planner=torch_optim_patch.LoadPlanner(optimizer), or after enable()."
_NAMES_SHOWN = 5
_GROUP_KEY = re.compile(r"((?:.*\.)?)param_groups\.(.+)\.(params|lr)")


def run(folder: Path) -> dict[str, Any]:
    checkpoint = Checkpoint(folder)
    damaged = checkpoint.damaged_files()
    findings = [f"{name} is missing or cut short." for name in damaged]
    if newer := [name for name in checkpoint.newer_files() if name not in damaged]:
        findings.append(
            f"{_first_names(newer)}: newer than the index. A later save into this folder may have "
            "been interrupted, so it may mix two steps. A copy that did not keep the files' times "
            "looks the same."
        )
    optimizers = [
        _summarize(checkpoint, prefix, names, findings)
        for prefix, names in _parameter_names(checkpoint).items()
    ]
    if not optimizers:
        findings.append("It holds no optimizer: no key has 'param_groups'.")
    return {"checkpoint": str(folder), "optimizers": optimizers, "findings": findings}


def _parameter_names(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """Map the prefix of each optimizer's keys to the names of its parameters."""
    names: dict[str, list[str]] = defaultdict(list)
    for match in filter(None, map(_GROUP_KEY.fullmatch, checkpoint.items)):
        prefix, group, option = match.groups()
        if option == "params":
            saved = checkpoint.read_small(match[0])
            names[prefix] += map(str, saved if isinstance(saved, list) else [])
        elif f"{prefix}param_groups.{group}.params" not in checkpoint.items:
            names[prefix].append(group)  # a flattened state dict has a group for each parameter
    return names


def _summarize(
    checkpoint: Checkpoint, prefix: str, names: list[str], findings: list[str]
) -> dict[str, Any]:
    """Summarize one optimizer, and add its problems to `findings`."""
    entries = _entries(checkpoint, f"{prefix}state.", names)
    rows: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    steps, shards, versions, unstepped = set(), 1, set(), []
    problems: dict[str, str] = {}
    for name, entry in entries.items():
        for key, path in entry.items():
            item = checkpoint.items[path]
            dtype = str(item.properties.dtype) if hasattr(item, "chunks") else "object"
            rows[key, dtype.removeprefix("torch.")].update(
                parameters=1, bytes=checkpoint.stored_bytes(path)
            )
            shards = max(shards, len(getattr(item, "chunks", ())))
            if problem := _problem(checkpoint, key, entry):
                problems.setdefault(problem, name)
        step = checkpoint.read_small(entry.get("step", ""))
        layout = checkpoint.read_small(entry.get(scales_format.LAYOUT, ""))
        if is_blank(step):
            unstepped.append(name)
        elif isinstance(step, int | float) or (isinstance(step, Tensor) and step.numel() == 1):
            steps.add(f"{float(step):.0f}")
        if isinstance(layout, Tensor) and layout.numel():
            versions.add(int(layout.flatten()[0]))
    findings += [f"{name} {problem}" for problem, name in problems.items()]
    return {
        "key": prefix.removesuffix("."),
        "parameters": len(entries),
        "without_state": [name for name, entry in entries.items() if not entry],
        "never_stepped": unstepped,
        "steps": sorted(steps, key=float),
        "shards": shards,
        "format_versions": sorted(versions),
        "state": [{"key": key, "dtype": dtype, **totals} for (key, dtype), totals in rows.items()],
    }


def _entries(checkpoint: Checkpoint, start: str, names: list[str]) -> dict[str, dict[str, str]]:
    """For each parameter, map the keys of its state to their full keys in the checkpoint."""
    entries: dict[str, dict[str, str]] = {name: {} for name in names}
    for path in checkpoint.items:
        if path.startswith(start):
            rest = path.removeprefix(start)
            dots = (at for at, letter in enumerate(rest) if letter == "." and rest[:at] in entries)
            if (at := next(dots, None)) is not None:
                entries[rest[:at]][rest[at + 1 :]] = path
    return entries


def _problem(checkpoint: Checkpoint, key: str, entry: dict[str, str]) -> str | None:
    moment = key.removesuffix(flashoptim.CODES)
    if moment == key or moment + flashoptim.SCALES not in entry:
        return None
    codes = checkpoint.items[entry[key]]
    scales = checkpoint.items[entry[moment + flashoptim.SCALES]]
    if codes.size == scales.size and codes.size.numel() > 1:
        return f"has scales with the parameter's shape, as NeMo's patch wrote them. {_PLANNER}"
    return f"has an unpatched flashoptim's scales, which fit only the same shards. {_PLANNER}"


def render(result: dict[str, Any]) -> Iterator[RenderableType]:
    for optimizer in result["optimizers"]:
        rows = [
            [
                shell.escape(row["key"]),
                shell.escape(row["dtype"]),
                row["parameters"],
                f"{row['bytes'] / 1e6:,.2f}",
            ]
            for row in optimizer["state"]
        ]
        yield shell.table(_title(optimizer), ["state", "dtype", ">parameters", ">MB"], rows)
        if optimizer["never_stepped"]:
            yield f"Never stepped: {_first_names(optimizer['never_stepped'])}"
        if optimizer["without_state"] and optimizer["state"]:
            yield (
                f"Without state: {_first_names(optimizer['without_state'])}. Unless these are "
                "frozen when it is loaded, that needs LoadPlanner or enable."
            )
    for finding in result["findings"]:
        yield f"Finding: {shell.escape(finding)}"
    if not result["findings"]:
        yield "No findings."


def _title(optimizer: dict[str, Any]) -> str:
    name, steps = shell.escape(optimizer["key"] or "Optimizer"), optimizer["steps"]
    title = f"{name}: {optimizer['parameters']} parameters in {optimizer['shards']} shards"
    if len(steps) > 1:
        return f"{title}, at step {steps[0]} to {steps[-1]}"
    return f"{title}, at step {steps[0]}" if steps else title


def _first_names(names: list[str]) -> str:
    shown = ", ".join(map(shell.escape, names[:_NAMES_SHOWN]))
    hidden = len(names) - _NAMES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown
