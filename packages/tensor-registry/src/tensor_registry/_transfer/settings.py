"""Judges the integers, booleans and strings that differ. No copy changes them."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tensor_registry import _private
from tensor_registry._introspect import safe_isinstance
from tensor_registry._metadata.manifest import Manifest
from tensor_registry._metadata.snapshot import CONCEALED, SCALARS, conceal
from tensor_registry._scan.state import State
from tensor_registry._scan.walk import Node

_GENERATION = re.compile(r"(?:.*\.)?generation_config(?=\.)")
_MERGED = re.compile(r"(?:^|\.)(?:merged_adapters\[\d+\]|merged)$")
_PRIVATE_STEP = re.compile(r"(?:^|\.)_")
_BOOKKEEPING = re.compile(
    rf"(?:^|\.)(?:\w*name_or_path|__\w+__|{'|'.join(_private.BOOKKEEPING)})(?:$|[.\[{{])"
)
_RUNTIME_MODULES = ("torch._dynamo", "torch.distributed", "torch.utils.hooks", "accelerate.hooks")
"""Objects from these modules hold counters and ids, which belong to the process."""


class Findings(NamedTuple):
    problems: dict[str, str]
    """The differences that are known to make a copy wrong."""
    doubts: dict[str, str]
    """The differences that may matter."""
    kept: tuple[str, ...]
    """The starts of the paths whose floats the target keeps."""


def compare(source: Manifest, target: Manifest, state: State) -> Findings:
    """Sort the scalars that differ. `state` is the target's."""
    differing = dict(_differences(source, target))
    nodes = dict(state.scalars(SCALARS)) if differing else {}
    problems, doubts, generation = {}, {}, set()
    has_mode_doubt = False
    for path, cause in differing.items():
        is_one_sided = not (path in source.scalars and path in target.scalars)
        if _MERGED.search(path) and not (is_one_sided and path.endswith("merged")):
            problems[path] = (
                f"{cause}: an adapter is merged on one side only, so it would be applied twice or "
                "not at all. Merge or unmerge it on both"
            )
        elif match := _GENERATION.match(path):
            if not (_BOOKKEEPING.search(path) or _PRIVATE_STEP.search(path[match.end() :])):
                generation.add(match[0])
        elif (
            _BOOKKEEPING.search(path)
            or (is_one_sided and _PRIVATE_STEP.search(path))
            or ((node := nodes.get(path)) and _belongs_to_the_process(node))
        ):
            continue
        elif path.rpartition(".")[2] != "training":
            doubts[path] = cause
        elif node and node.parent and not has_mode_doubt and _mode_matters(node.parent.value):
            doubts[path], has_mode_doubt = cause, True  # one path stands for the whole model
    one_sided_floats = source.floats.keys() ^ target.floats.keys()
    generation.update(match[0] for match in map(_GENERATION.match, one_sided_floats) if match)
    for path in sorted(generation):
        doubts[path] = "differs in more than floats, so the target keeps all of its own settings"
    return Findings(problems, doubts, tuple(f"{path}." for path in generation))


def _differences(source: Manifest, target: Manifest) -> Iterator[tuple[str, str]]:
    for path in source.scalars | target.scalars:
        there, here = source.scalars.get(path), target.scalars.get(path)
        if there == here or (isinstance(here, str) and there == conceal(here)):
            continue
        if there is None or here is None:
            lacking = source if there is None else target
            is_other_state = path in lacking.floats or path in lacking.tensors
            if is_other_state or not lacking.has_all_scalars:
                continue
        yield path, f"{_describe(there)} in the source, {_describe(here)} in the target"


def _describe(value: object) -> str:
    if isinstance(value, str) and value.startswith(CONCEALED):
        return "a string"
    return "nothing" if value is None else repr(value)


def _belongs_to_the_process(node: Node) -> bool:
    """Return whether a runtime's own object lies between a scalar and the nearest module."""
    holder = node.parent
    while holder and not safe_isinstance(holder.value, torch.nn.Module):
        if str(type(holder.value).__module__).startswith(_RUNTIME_MODULES):
            return True
        holder = holder.parent
    return False


def _mode_matters(module: Any) -> bool:
    """Return whether a module may compute differently in training and in evaluation."""
    if not safe_isinstance(module, torch.nn.Module):
        return True
    functions = [vars(base).get("forward") for base in type(module).__mro__]
    functions += [getattr(function, "__wrapped__", None) for function in functions]
    codes = [code for function in functions if (code := getattr(function, "__code__", None))]
    if not any("training" in code.co_names for code in codes):
        return False
    rates = [
        value
        for name, value in vars(module).items()
        if type(value) in (int, float) and re.fullmatch(r"p|.*(drop|jitter|noise).*", name)
    ]
    return not rates or any(rates)
