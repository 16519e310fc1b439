"""Converts between the forms of a state dict: nested or flattened, of one optimizer or several."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._sharding.tree import suffixes_by_prefix
from torch_optim_patch._state.fields import Entry

Names = Sequence[Sequence[Sequence[str]]]
"""For each group and each of its parameters, the names that the parameter has in the model."""


def concatenate(state_dicts: Sequence[Entry]) -> Entry:
    """Join several optimizers' state dicts. Indices are shifted, and names are kept."""
    state: dict[Any, Entry] = {}
    groups, offset = [], 0
    for each in state_dicts:

        def shift(key: Any, offset: int = offset) -> Any:
            return key + offset if isinstance(key, int) else key

        state |= {shift(key): entry for key, entry in each["state"].items()}
        groups += [g | {"params": [*map(shift, g["params"])]} for g in each["param_groups"]]
        offset += sum(len(group["params"]) for group in each["param_groups"])
    return {"state": state, "param_groups": groups}


def by_position(state_dict: Any, group_counts: Sequence[int], index: int) -> Any:
    """Return one optimizer's part of the state dict of several, which have so many groups."""
    if len(group_counts) == 1:
        return state_dict
    groups, start = state_dict["param_groups"], sum(group_counts[:index])
    if len(groups) != sum(group_counts):
        raise OptimizerStateError(
            f"the state dict has {len(groups)} groups, and the optimizer has {sum(group_counts)}."
        )
    return {"state": state_dict["state"], "param_groups": groups[start:][: group_counts[index]]}


def has_indices(state_dict: Any) -> bool:
    """Return whether a nested state dict identifies the parameters by index, and not by name."""
    groups = state_dict.get("param_groups", ())
    return any(isinstance(key, int) for group in groups for key in group["params"])


def flatten(state_dict: Entry) -> Entry:
    """Flatten as `flatten_optimizer_state_dict` does, but accept values of any type."""
    flat: Entry = {}

    def add(path: str, value: Any) -> None:
        if isinstance(value, dict):
            for key, child in value.items():
                add(f"{path}.{key}", child)
        else:
            flat[path] = value

    add("state", state_dict["state"])
    for group in state_dict["param_groups"]:
        options = {key: value for key, value in group.items() if key != "params"}
        for name in group["params"]:
            flat |= {f"param_groups.{name}.{key}": value for key, value in options.items()}
    return flat


def by_name(state_dict: Any, names: Names) -> tuple[Entry, list[str]]:
    """Pick one optimizer's part from a nested or a flattened state dict.

    Returns:
        A nested state dict in the optimizer's order, and the names that no saved group has.
    """
    if not (isinstance(state_dict, Mapping) and state_dict):
        raise OptimizerStateError(
            "this rank was given no state dict. Give every rank one, or pass "
            "StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)."
        )
    state, options = _by_parameter(state_dict, names)
    picked: Entry = {"state": {}, "param_groups": []}
    unsaved = []
    for group in names:
        chosen = [
            next((name for name in aliases if name in options or name in state), aliases[0])
            for aliases in group
        ]
        unsaved += [name for name in chosen if name not in options and name not in state]
        picked["state"] |= {name: state[name] for name in chosen if name in state}
        saved: Entry = next((options[name] for name in chosen if name in options), {})
        if not chosen:
            saved = next((g for g in state_dict.get("param_groups", ()) if not g["params"]), {})
        picked["param_groups"].append({**saved, "params": chosen})
    return picked, unsaved


def group_mates(state_dict: Any, names: set[str]) -> list[str]:
    """Return the names of all parameters that were saved in a group with one of these."""
    groups = [group["params"] for group in state_dict.get("param_groups", ())]
    return [name for group in groups if not names.isdisjoint(group) for name in group]


def _by_parameter(state_dict: Any, names: Names) -> tuple[Entry, Entry]:
    """Return the entries and the options, by name."""
    if "state" in state_dict:
        groups = state_dict["param_groups"]
        return state_dict["state"], {name: group for group in groups for name in group["params"]}
    suffixes = suffixes_by_prefix(state_dict)

    def unflatten(kind: str) -> Entry:
        paths = {name: f"{kind}.{name}." for group in names for each in group for name in each}
        return {
            name: {key: state_dict[path + key] for key in suffixes[path]}
            for name, path in paths.items()
            if path in suffixes
        }

    return unflatten("state"), unflatten("param_groups")
