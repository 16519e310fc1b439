"""Summarizes the optimizer state in a distributed checkpoint, without loading it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from torch import Tensor

from torch_optim_patch._adapters import flashoptim
from torch_optim_patch._checkpoint.save import IRREGULAR_SUFFIX
from torch_optim_patch._cli import shell
from torch_optim_patch._cli.metadata import Checkpoint
from torch_optim_patch._state import scales_format
from torch_optim_patch._state.fields import is_blank

_PLANNER = "Load it with planner=torch_optim_patch.LoadPlanner(optimizer)."
_GROUP_KEY = re.compile(r"((?:.*\.)?)param_groups\.(.+)\.(params|lr)")


def run(folder: Path) -> dict[str, Any]:
    checkpoint = Checkpoint(folder)
    findings = [f"{name} is missing or cut short." for name in checkpoint.damaged_files()]
    found = filter(None, map(_GROUP_KEY.fullmatch, checkpoint.items))
    members: dict[str, list[str]] = defaultdict(list)
    for key, prefix, group, last in ((it[0], *it.groups()) for it in found):
        if last == "params":
            names = checkpoint.read_small(key)
            members[prefix] += map(str, names if isinstance(names, list) else [])
        elif f"{prefix}param_groups.{group}.params" not in checkpoint.items:
            members[prefix].append(group)  # flattened
    optimizers = [_summarize(checkpoint, *it, findings) for it in members.items()]
    if not optimizers:
        findings.append("It holds no optimizer: no key has 'param_groups'.")
    return {"checkpoint": str(folder), "optimizers": optimizers, "findings": findings}


def _summarize(
    checkpoint: Checkpoint, prefix: str, names: list[str], findings: list[str]
) -> dict[str, Any]:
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
        step, layout = (
            checkpoint.read_small(entry.get(it, "")) for it in ("step", scales_format.LAYOUT)
        )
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
    """For each parameter, the keys of its state, with their keys in the checkpoint."""
    entries: dict[str, dict[str, str]] = {name: {} for name in names}
    for path in checkpoint.items:
        if path.startswith(start):
            rest = path.removeprefix(start)
            dots = (at for at, letter in enumerate(rest) if letter == "." and rest[:at] in entries)
            if (at := next(dots, None)) is not None:
                entries[rest[:at]][rest[at + 1 :]] = path
    return entries


def _problem(checkpoint: Checkpoint, key: str, entry: dict[str, str]) -> str | None:
    if key.endswith(IRREGULAR_SUFFIX):
        return f"has more state than a new optimizer asks for. {_PLANNER}"
    moment = key.removesuffix(flashoptim.CODES)
    if moment == key or moment + flashoptim.SCALES not in entry:
        return None
    codes, scales = (checkpoint.items[entry[it]] for it in (key, moment + flashoptim.SCALES))
    if codes.size == scales.size and codes.size.numel() > 1:
        return f"has scales with the parameter's shape, as NeMo's patch wrote them. {_PLANNER}"
    return f"has an unpatched flashoptim's scales, which fit only the same shards. {_PLANNER}"


def render(result: dict[str, Any]) -> Iterator[RenderableType]:
    for it in result["optimizers"]:
        steps = " to ".join(dict.fromkeys(it["steps"][:1] + it["steps"][-1:]))
        yield shell.table(
            f"{it['key'] or 'Optimizer'}: {it['parameters']} parameters in {it['shards']} shards"
            + (f", at step {steps}" if steps else ""),
            ["state", "dtype", ">parameters", ">MB"],
            (
                [row["key"], row["dtype"], row["parameters"], f"{row['bytes'] / 1e6:,.2f}"]
                for row in it["state"]
            ),
        )
        if it["never_stepped"]:
            yield f"Never stepped: {_some(it['never_stepped'])}"
        if it["without_state"] and it["state"]:
            yield (
                f"Without state: {_some(it['without_state'])}. Unless these are frozen when it is "
                "loaded, that needs LoadPlanner."
            )
    yield "\n".join(f"Finding: {finding}" for finding in result["findings"]) or "No findings."


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
