"""State outside `optimizer.state`: a wrapper's own, and tensors in an optimizer's attributes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torch_optim_patch._checkpoint.keys import ATTRIBUTE_PREFIX, BY_PARAM_PREFIX
from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._sharding.groups import innermost_optimizers, own_attributes
from torch_optim_patch._sharding.shard import Shard, full_tensor, local_tensor
from torch_optim_patch._sharding.tree import flatten_tree, unflatten_tree
from torch_optim_patch._state.fields import Entry

_SMALLEST_ADDRESS = 1 << 32


class Source(NamedTuple):
    """Some items of a live dictionary, such as an object's attributes, and their stored label."""

    label: str
    items: dict[str, Any]
    names: list[str]


class WrapperState:
    """Finds what a wrapper keeps itself, whatever form its own state dict has.

    Args:
        wrapper: The wrapper.
        is_new: Whether it has yet to step. Its counters are then the numbers that change from now
            on. Otherwise all of its integers count.
    """

    def __init__(self, wrapper: Any, *, is_new: bool) -> None:
        self.wrapper, self.label = wrapper, type(wrapper).__name__
        self._initial = {
            name: value
            for name, value in own_attributes(wrapper).items()
            if isinstance(value, int | float) and (is_new or type(value) is not int)
        }

    def sources(self, *, only_counters: bool) -> list[Source]:
        attributes = own_attributes(self.wrapper)
        names = [
            name
            for name, value in attributes.items()
            if isinstance(value, int | float) and value != self._initial.get(name)
            if not (isinstance(value, bool) and name.startswith("_"))  # a flag for one step
        ]
        sources = [Source(self.label, vars(self.wrapper), names)]
        if only_counters:
            return sources
        leaves = innermost_optimizers(self.wrapper)
        shared = {id(entry) for leaf in leaves for entry in (leaf.state, *leaf.state.values())}
        for name, value in (attributes | {"state": vars(self.wrapper).get("state")}).items():
            entries = value.values() if isinstance(value, Mapping) else ()
            if _holds_state(value) and shared.isdisjoint(map(id, (value, *entries))):
                names.append(name)
        shared = {id(group) for leaf in leaves for group in leaf.param_groups}
        for i, group in enumerate(vars(self.wrapper).get("param_groups", ())):
            if id(group) not in shared:
                options = [key for key in group if key not in ("params", "param_names")]
                sources.append(Source(f"{self.label}[{i}]", group, options))
        return sources


def export(sources: Iterable[Source], first: Tensor | None) -> dict[Tensor, Entry]:
    """Return the stored keys by parameter. What belongs to no parameter goes with `first`."""
    entries: dict[Tensor, Entry] = defaultdict(dict)
    for label, items, names in sources:
        for name in names:
            rest = items.get(name)
            if isinstance(rest, Mapping):
                for param in (key for key in rest if isinstance(key, Tensor)):
                    entries[param] |= _stored(BY_PARAM_PREFIX, label, name, rest[param])
                rest = {key: value for key, value in rest.items() if not isinstance(key, Tensor)}
            if first is not None and name in items:
                entries[first] |= _stored(ATTRIBUTE_PREFIX, label, name, rest)
    return entries


def restore(sources: Iterable[Source], saved: dict[Tensor, Entry], params: list[Any]) -> None:
    """Put the stored keys back. A collective."""
    targets = {source.label: source.items for source in sources}
    by_shape = {param.shape: param for param in reversed(params)}
    for param, entry in saved.items():
        by_attribute: dict[tuple[str, str, str], Entry] = defaultdict(dict)
        for key, value in entry.items():
            prefix, _, path = key.partition("::")
            label, _, path = path.partition(".")
            by_attribute[f"{prefix}::", label, path.partition(".")[0]][path] = value
        for (prefix, label, name), flat in by_attribute.items():
            items, is_by_param = targets[label], prefix == BY_PARAM_PREFIX
            container: Any = items.setdefault(name, {}) if is_by_param else items
            slot = param if is_by_param else name
            like = {name: container.get(slot)}
            live = flatten_tree(like)
            for path, value in flat.items():
                if isinstance(value, Tensor):
                    fallback = param if value.shape == param.shape else by_shape.get(value.shape)
                    flat[path] = _placed(value, live.get(path), fallback, param)
            restored = unflatten_tree(flat, like)[name]
            if isinstance(like[name], dict):
                like[name].update(restored)
            else:
                container[slot] = restored


def check(sources: Iterable[Source], saved: dict[Tensor, Entry], live: dict[Tensor, Entry]) -> None:
    """Raise unless each saved key has a source, and each live tensor was saved."""
    labels = {source.label for source in sources}
    for key in (key for entry in saved.values() for key in entry):
        if key.partition("::")[2].partition(".")[0] not in labels:
            raise OptimizerStateError(
                f"the state dict has {key!r}, and this optimizer has no such wrapper. Wrap it as "
                "it was when saved, and load the wrapper."
            )
    for param, entry in live.items():
        for key, value in entry.items():
            if getattr(value, "ndim", 0) and key not in saved.get(param, ()):
                raise OptimizerStateError(
                    f"the state dict has no {key!r}. Check that the same optimizer and wrapper "
                    "saved it."
                )


def place_like(value: Tensor, like: Tensor) -> Tensor:
    """Return the value with the device and the placements of `like`. A collective."""
    if not isinstance(like, DTensor):
        plain: Tensor = full_tensor(value).to(like.device)
        return plain
    shard = Shard.of(like)
    return shard.distribute(shard.local_part(value).to(like.device))


def _placed(value: Tensor, live: Any, same_shape: Tensor | None, param: Tensor) -> Tensor:
    if isinstance(live, Tensor) and (live.shape, live.dtype) == (value.shape, value.dtype):
        local_tensor(live).copy_(local_tensor(place_like(value, live)))
        return live  # something else may refer to it
    if value.ndim == 0:
        return value
    return value.to(param.device) if same_shape is None else place_like(value, same_shape)


def _holds_state(value: Any) -> bool:
    leaves = flatten_tree({"": _by_position(value)}).values()
    return any(isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter) for leaf in leaves)


def _by_position(value: Any) -> Any:
    """Drop a dictionary's keys if they are parameters, since printing one is a collective."""
    if isinstance(value, Mapping) and any(isinstance(key, Tensor) for key in value):
        return dict(enumerate(value.values()))
    return value


def _stored(prefix: str, label: str, name: str, value: Any) -> Entry:
    if not _is_storable(value):
        raise OptimizerStateError(
            f"{label} keeps state in its attribute {name!r}, in a form that no state dict holds, "
            "so it could not resume. Keep it in `state`, or define state_dict and load_state_dict."
        )
    return {f"{prefix}{label}.{path}": leaf for path, leaf in flatten_tree({name: value}).items()}


def _is_storable(value: Any) -> bool:
    if isinstance(value, Mapping):
        # A large integer is an object's id, which another process would not recognize.
        has_names = all(
            isinstance(key, str) or (isinstance(key, int) and key < _SMALLEST_ADDRESS)
            for key in value
        )
        return has_names and all(map(_is_storable, value.values()))
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Tensor):
        return all(map(_is_storable, value))
    return value is None or (
        isinstance(value, Tensor | int | float | str | bytes)
        and not isinstance(value, nn.Parameter)
    )
