"""Gathers full state dicts from the ranks, and broadcasts one from rank 0, a tensor at a time."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._sharding.ranks import Ranks
from torch_optim_patch._sharding.shard import full_tensor
from torch_optim_patch._sharding.tree import flatten_tree, map_tensors, skeleton
from torch_optim_patch._state.fields import Entry

_WEIGHTS_ONLY = (
    Tensor,
    type(None),
    int,
    float,
    complex,
    str,
    bytes,
    set,
    torch.dtype,
    torch.device,
)


class _Pending(NamedTuple):
    """Stands for a tensor that follows in a collective of its own."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def place(state_dict: Entry, *, full: bool, to_cpu: bool, keep: bool) -> None:
    """Gather the tensors of a state dict, move them to the CPU, or both, in place. A collective.

    A rank that does not `keep` the result drops each tensor at once.
    """

    def move(tensor: Tensor) -> Any:
        tensor = full_tensor(tensor) if full else tensor
        return (tensor.to("cpu") if to_cpu else tensor) if keep else None

    for values in (*state_dict["state"].values(), *state_dict["param_groups"]):
        for key, value in values.items():
            if isinstance(value, Tensor):
                values[key] = move(value)


def share_owned(entries: dict[Any, Entry], ranks: Ranks, *, to_cpu: bool, keep: bool) -> None:
    """Add to the entries the keys that only other ranks have. A collective."""
    outline = {name: {k: _outlined(v) for k, v in entry.items()} for name, entry in entries.items()}
    held = ranks.all_gather_objects({name: list(entry) for name, entry in entries.items()})
    partial = {
        name: {k: v for k, v in entry.items() if not all(k in row.get(name, ()) for row in held)}
        for name, entry in outline.items()
    }
    done = set()
    for source, offered in ranks.all_gather_objects((ranks.coordinate, partial)):
        for name, entry in offered.items():
            for key, value in entry.items():
                if (name, key) in done:
                    continue
                done.add((name, key))
                if isinstance(value, _Pending):
                    own = entries.get(name, {}).get(key)
                    value = ranks.broadcast(own, value.shape, value.dtype, source)
                    value = (value.to("cpu") if to_cpu else value) if keep else None
                entries.setdefault(name, {})[key] = value


def from_first_rank(
    read: Callable[[], Entry], ranks: Ranks, keep: Callable[[int, str, Tensor], Any]
) -> Entry:
    """Return the state dict that `read` returns on the first rank, or raise on all. A collective.

    Args:
        read: Returns a nested state dict.
        ranks: Those that take part.
        keep: Given a parameter's position, a key and its tensor, returns what this rank needs.
    """
    entries: dict[Any, Entry] = {}
    message: Any = None
    if not any(ranks.coordinate):
        try:
            given = read()
            groups = skeleton(given["param_groups"], _on_cpu)
            names = [name for group in groups for name in group["params"] if name in given["state"]]
            entries = {name: flatten_tree(given["state"][name] or {}) for name in names}
            outline = {n: {k: _outlined(v) for k, v in e.items()} for n, e in entries.items()}
            message = {"state": outline, "param_groups": groups}
        except OptimizerStateError as error:
            message = str(error)
        except (AttributeError, KeyError, TypeError) as error:
            message = f"the state dict is malformed ({error!r})."
    result: Entry = ranks.broadcast_object(message)
    if isinstance(result, str):
        raise OptimizerStateError(result)
    names = [name for group in result["param_groups"] for name in group["params"]]
    for position, name in enumerate(names):
        entry = result["state"].get(name, {})
        for key, value in entry.items():
            if isinstance(value, _Pending):
                own, first = entries.get(name, {}).get(key), (0,) * len(ranks.groups)
                entry[key] = keep(position, key, ranks.broadcast(own, *value, first))
    return result


def warn_if_only_pickle_loads(state_dict: Entry) -> None:
    """Warn in the job that saves, since trainers load a full state dict with `weights_only`."""
    for name, entry in state_dict["state"].items():
        for key, value in entry.items():
            items = value if type(value) in (list, tuple) else [value]
            if not all(isinstance(item, (*_WEIGHTS_ONLY, list, tuple, dict)) for item in items):
                warnings.warn(
                    f"the state's {key!r} of {name!r} is a {type(value).__name__}, which "
                    "torch.load reads only with weights_only=False. Save a sharded checkpoint.",
                    RuntimeWarning,
                    stacklevel=2,
                )
                return


def _outlined(value: Any) -> Any:
    if type(value) is Tensor and value.ndim > 0 and value.layout == torch.strided:
        return _Pending(tuple(value.shape), value.dtype)
    return None if hasattr(value, "device_mesh") else map_tensors(_on_cpu, value)


def _on_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value
