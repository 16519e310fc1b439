"""Makes Paddle's checkpoints hold, and take, the full weights of a sharded model.

Most shards are blocks of the full weight, which Paddle can describe. Those of a fused projection
are not, so one rank of the group saves and loads that weight whole.
"""

import gc
import inspect
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed import ShardedWeight
from paddle.nn import Layer

from paddle_comm._communicator import Communicator
from paddle_comm._private import is_initialized, patch, wrap
from paddle_comm.nn._checks.agreement import compare, gather_numbers
from paddle_comm.nn._layout import Layout, layout_of, sharded_parameters

State = Mapping[str, Any]


class _Shard(ShardedWeight):
    layout: Layout  # which outlasts a cast of `local_tensor`


def install() -> None:
    wrap(Layer.set_state_dict, _set_state_dict)
    wrap(dist.save_state_dict, _save)
    wrap(dist.load_state_dict, _load)
    patch("full_param", _save)


def describe_shard(key: str, shard: Tensor, layout: Layout) -> ShardedWeight:
    """Describe a shard as one block. Saving and loading replace that of a fused projection."""
    rank, size = layout.communicator.rank, layout.communicator.size
    start = layout.own_spans[0][0] if len(layout.own_spans) == 1 else layout.length * rank // size
    offset = tuple(start if axis == layout.axis else 0 for axis in range(len(shard.shape)))
    full_shape = tuple(layout.full_shape(shard.shape))
    described = _Shard(key, shard, tuple(shard.shape), full_shape, offset)
    described.layout = layout
    return described


def _set_state_dict(
    load: Callable[..., Any], model: Layer, state_dict: State, use_structured_name: bool = True
) -> Any:
    shards, given_shards = {}, []
    for prefix, layer in model.named_sublayers(include_self=True, remove_duplicate=False):
        for name, parameter in layer.named_parameters(prefix, include_sublayers=False):
            key = name if use_structured_name else parameter.name
            if (layout := layout_of(parameter)) is None or (value := state_dict.get(key)) is None:
                continue
            value = value if isinstance(value, Tensor | np.ndarray) else np.array(value)
            shape, full_shape = list(value.shape), layout.full_shape(parameter.shape)
            if shape == full_shape:
                full = value.detach() if isinstance(value, Tensor) else paddle.to_tensor(value)
                shards[key] = layout.take(full)
            elif shape == list(parameter.shape):
                given_shards += [layer._checks] if hasattr(layer, "_checks") else []
            else:
                raise ValueError(
                    f"{key} has the shape {shape}. Give the full weight, {full_shape}, or this "
                    f"rank's shard, {list(parameter.shape)}. To change the number of ranks, use "
                    "dist.save_state_dict and dist.load_state_dict."
                )
    result = load(model, {**state_dict, **shards} if shards else state_dict, use_structured_name)
    for checks in given_shards:
        checks.expect_own_shard()
    return result


def _save(save: Callable[..., Any], state_dict: State, *arguments: Any, **options: Any) -> Any:
    layouts = _find_layouts(state_dict)
    _check_no_copies(state_dict, layouts)
    if layouts:
        entries = dict(_entries(state_dict))
        for key, value in entries.items():
            if not is_initialized(_tensor_of(value)):
                raise ValueError(f"{key} has no values yet. Initialize or load it first.")
        state_dict = _describe_all(entries, layouts, _choose_owners(entries, layouts))
    return save(state_dict, *arguments, **options)


def _load(load: Callable[..., None], state_dict: State, *arguments: Any, **options: Any) -> None:
    if not (layouts := _find_layouts(state_dict)):
        return load(state_dict, *arguments, **options)
    entries = dict(_entries(state_dict))
    settings = inspect.signature(load).bind(state_dict, *arguments, **options).arguments
    if settings.get("aoa_config") is None:  # which renames and reshapes
        _check_checkpoint(entries, layouts, settings)
    owners = _choose_owners(entries, layouts)
    targets = _describe_all(entries, layouts, owners)
    with _staying_on_the_cpu():
        load(dict(targets), *arguments, **options)
    for key, value in entries.items():
        tensor, target = _tensor_of(value), targets.pop(key, None)
        if key in owners:
            layout = layouts[key]
            full = _tensor_of(target) if target else _zeros(tensor, layout.full_shape(tensor.shape))
            tensor.set_value(layout.take(layout.communicator.broadcast(full, owners[key])))
        elif not is_initialized(tensor):
            tensor.set_value(_tensor_of(target))
    return None


def _choose_owners(entries: State, layouts: dict[str, Layout]) -> dict[str, int]:
    """Spread the weights that are stored whole over their ranks, so that none holds many more."""
    owners, loads = {}, Counter[int]()
    for key, layout in layouts.items():
        if layout.is_stored_whole:
            owners[key] = min(range(layout.communicator.size), key=loads.__getitem__)
            loads[owners[key]] += prod(_tensor_of(entries[key]).shape)
    return owners


def _describe_all(
    entries: State, layouts: dict[str, Layout], owners: dict[str, int]
) -> dict[str, ShardedWeight | Tensor]:
    """Return what this rank gives Paddle, which takes no mix of described and plain tensors."""
    described: dict[str, ShardedWeight | Tensor] = {}
    for key, value in entries.items():
        tensor, layout = _tensor_of(value), layouts.get(key)
        has_values = is_initialized(tensor)
        memory = tensor.detach() if has_values else _zeros(tensor, tensor.shape)
        if layout is None and has_values and (tensor is not value or tensor.is_dist()):
            described[key] = value
        elif layout is None:
            described[key] = _describe_whole(key, memory)
        elif key not in owners:
            described[key] = describe_shard(key, memory, layout)
        else:
            full = layout.gather(memory)
            if owners[key] == layout.communicator.rank:
                described[key] = _describe_whole(key, full)
    return described


def _describe_whole(key: str, tensor: Tensor) -> ShardedWeight:
    shape = tuple(tensor.shape)
    return ShardedWeight(key, tensor, shape, shape, (0,) * len(shape))


def _zeros(like: Tensor, shape: list[int]) -> Tensor:
    return paddle.zeros(shape, like.dtype)


def _check_checkpoint(entries: State, layouts: dict[str, Layout], settings: State) -> None:
    """Paddle would fill what it can of a tensor, and leave the rest as it was."""
    dist.barrier(settings.get("process_group"))  # Another rank may still be writing.
    folder, version = Path(settings["path"]), settings.get("unique_id")
    files = list(folder.glob(f"{'[0-9]*' if version is None else version}.metadata"))
    if not files:
        return
    newest = max(files, key=lambda file: (len(file.name), file.name))
    stored = paddle.load(str(newest)).state_dict_metadata
    for key, value in entries.items():
        tensor = _tensor_of(value)
        if key not in stored and not is_initialized(tensor):
            raise ValueError(f"{key} has no values yet, and the checkpoint {folder} lacks it")
        if key in stored and key in layouts:
            shape, full_shape = stored[key][0].global_shape, layouts[key].full_shape(tensor.shape)
            if shape is not None and list(shape) != full_shape:
                raise ValueError(
                    f"{key} has the shape {list(shape)} in the checkpoint {folder}, but the full "
                    f"weight has the shape {full_shape}"
                )


@contextmanager
def _staying_on_the_cpu() -> Iterator[None]:
    """Paddle moves every tensor that it sends to a GPU, even in a build that has none."""
    move = Tensor.cuda
    if not paddle.is_compiled_with_cuda():
        Tensor.cuda = lambda tensor: tensor  # type: ignore[assignment, method-assign, misc]
    try:
        yield
    finally:
        Tensor.cuda = move  # type: ignore[method-assign]


def _find_layouts(state: State) -> dict[str, Layout]:
    """Return the layouts of the entries that are shards, views of them, or an optimizer's state."""
    shards = sharded_parameters()
    by_name = {shard.name: (shard, layout) for shard, layout in shards}
    by_memory = {entry[0].data_ptr(): entry for entry in shards if is_initialized(entry[0])}
    layouts = {}
    for key, value in _entries(state) if isinstance(state, dict) else []:
        if not isinstance(tensor := _tensor_of(value), Tensor):
            return {}  # Paddle rejects such a state.
        if tensor.is_dist():
            continue
        layout = value.layout if isinstance(value, _Shard) else layout_of(tensor)
        if layout is None and is_initialized(tensor):
            entry = by_memory.get(tensor.data_ptr()) or _owner_of_state(tensor.name, by_name)
            shape = value.local_shape if isinstance(value, ShardedWeight) else tensor.shape
            layout = entry[1] if entry and list(entry[0].shape) == list(shape) else None
        if layout is not None and not getattr(value, "is_flattened", False):
            layouts[key] = layout
        elif layout is not None and layout.is_stored_whole:
            raise NotImplementedError(
                f"{key} is a flattened part of a fused projection's shard, which a distributed "
                "checkpoint cannot describe. Save each rank's state with paddle.save."
            )
    groups = dict.fromkeys(layout.communicator for layout in layouts.values())
    return layouts if all(_have_same_keys(state, group) for group in groups) else {}


def _have_same_keys(state: State, communicator: Communicator) -> bool:
    """A program may keep the shards apart itself, with the rank in each key."""
    checksum = zlib.crc32(" ".join(key for key, _ in _entries(state)).encode())
    return len(np.unique(gather_numbers([checksum], communicator))) == 1


def _check_no_copies(state: State, layouts: dict[str, Layout]) -> None:
    """Paddle would keep one rank's copy of a shard, which it takes for a replicated tensor."""
    plain = {
        key: value
        for key, value in (_entries(state) if isinstance(state, dict) else [])
        if isinstance(value, Tensor) and key not in layouts
        if is_initialized(value) and not value.is_dist()
    }
    gc.collect()  # Otherwise, a deleted model might linger on only some ranks.
    shapes: dict[Communicator, list[list[int]]] = {}
    for shard, layout in sharded_parameters() if plain else []:
        shapes.setdefault(layout.communicator, []).append(list(shard.shape))
    for communicator, shard_shapes in shapes.items():
        suspects = [key for key, tensor in plain.items() if list(tensor.shape) in shard_shapes]
        for key in suspects if suspects and _have_same_keys(state, communicator) else []:
            if compare(plain[key], communicator).other_rank is not None:
                raise ValueError(
                    f"{key} differs between the ranks, but the checkpoint would keep one rank's. "
                    "If it is a copy of a shard, save model.sharded_state_dict(), in which you "
                    "can replace each entry's local_tensor."
                )


def _owner_of_state(
    name: str, by_name: dict[str, tuple[Tensor, Layout]]
) -> tuple[Tensor, Layout] | None:
    """An optimizer names its state after the parameter, as in `linear_0.w_0_moment1_0`."""
    while name := name.rpartition("_")[0]:
        if name in by_name:
            return by_name[name]
    return None


def _entries(state: State, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in state.items():
        if isinstance(value, dict):
            yield from _entries(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _tensor_of(value: Any) -> Any:
    return value.local_tensor if isinstance(value, ShardedWeight) else value
