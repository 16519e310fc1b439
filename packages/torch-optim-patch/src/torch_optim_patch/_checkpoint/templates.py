"""Finds patched optimizers' groups within the state dict that `dcp.load` is to fill."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_optim_patch._checkpoint import registry
from torch_optim_patch._checkpoint.saver import Saver
from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._sharding.tree import suffixes_by_prefix

_FLAT_GROUPS = "param_groups."


class Section(NamedTuple):
    """One parameter's entry, or one set of options, within a nested or a flattened state dict."""

    container: dict[str, Any]
    start: str
    """What precedes each key in the container."""
    path: str
    """What precedes each key in the checkpoint."""
    keys: list[str]

    def get(self, key: str) -> Any:
        return self.container.get(self.start + key)

    def set(self, key: str, value: Any) -> None:
        self.container[self.start + key] = value

    def remove(self, key: str) -> None:
        del self.container[self.start + key]


@dataclass(frozen=True)
class GroupTemplate:
    """One parameter group of a patched optimizer, as a state dict has it."""

    saver: Saver
    index: int
    """The group's index in the optimizer."""
    names: list[Any]
    tree: dict[str, Any]
    """The optimizer's state dict, which may hold other optimizers' groups too."""
    prefix: str
    """The path of `tree` in the checkpoint."""
    position: int = 0
    """The group's index in a nested `tree`."""
    flat_keys: dict[str, list[str]] | None = None
    """The suffixes of a flattened `tree`'s keys, by prefix."""

    @property
    def is_flat(self) -> bool:
        return self.flat_keys is not None

    def option_sections(self) -> list[Section]:
        if self.is_flat:
            return [self._flat_section(f"{_FLAT_GROUPS}{name}.") for name in self.names]
        options = self.tree["param_groups"][self.position]
        return [Section(options, "", f"{self.prefix}param_groups.{self.position}.", [*options])]

    def entry_section(self, name: Any, *, create: bool) -> Section:
        if self.is_flat:
            return self._flat_section(f"state.{name}.")
        state = self.tree["state"]
        entry = state.setdefault(name, {}) if create else state.get(name, {})
        return Section(entry, "", f"{self.prefix}state.{name}.", [*entry])

    def _flat_section(self, start: str) -> Section:
        return Section(self.tree, start, self.prefix + start, (self.flat_keys or {}).get(start, []))


def has_tags(state_dict: Any) -> bool:
    tags = registry.owners_by_tag()
    return bool(tags) and any(id(value) in tags for value in _option_values(state_dict))


def templates_by_tag(state_dict: Any) -> list[GroupTemplate]:
    """Return the groups that patched optimizers have tagged."""
    tags, templates = registry.owners_by_tag(), []
    for prefix, tree in _optimizer_dicts(state_dict, ""):
        # Each is a tag's patch and group index, the parameters' names, and a position.
        found: list[tuple[Any, list[Any], int]] = []
        if is_nested := "param_groups" in tree:
            for position, options in enumerate(tree["param_groups"]):
                if tag := next((tags[id(v)] for v in options.values() if id(v) in tags), None):
                    found.append((tag, options["params"], position))
        else:
            names = defaultdict(list)
            for key, value in tree.items():
                if id(value) in tags and key.startswith(_FLAT_GROUPS):
                    names[tags[id(value)]].append(key.removeprefix(_FLAT_GROUPS).rpartition(".")[0])
            found = [(tag, members, 0) for tag, members in names.items()]
        flat_keys = None if is_nested or not found else suffixes_by_prefix(tree)
        for (installed, index), members, position in found:
            group = installed.optimizer.param_groups[index]
            saver = installed.saver()
            if saver and len(members) == len(group["params"]):
                templates.append(
                    GroupTemplate(saver, index, members, tree, prefix, position, flat_keys)
                )
    return templates


def templates_by_order(state_dict: Any, savers: list[Saver]) -> list[GroupTemplate]:
    """Pair the groups of nested state dicts with those of the optimizers, in order."""
    own = [
        (saver, index, len(group["params"]))
        for saver in savers
        for index, group in enumerate(saver.optimizer.param_groups)
    ]
    found = [
        (options["params"], tree, prefix, position)
        for prefix, tree in _optimizer_dicts(state_dict, "")
        for position, options in enumerate(tree.get("param_groups", ()))
    ]
    if [len(names) for names, *_ in found] != [size for *_, size in own]:
        raise OptimizerStateError(
            "the state dict does not have the groups of LoadPlanner's optimizers. Give it all of "
            "them, and get the state dict from them."
        )
    pairs = zip(own, found, strict=True)
    return [GroupTemplate(saver, index, *place) for (saver, index, _), place in pairs]


def _option_values(state_dict: Any) -> Iterator[Any]:
    for _, tree in _optimizer_dicts(state_dict, ""):
        for options in tree.get("param_groups", [tree]):
            yield from options.values()


def _optimizer_dicts(tree: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield each optimizer's state dict within `tree`, with the prefix of its keys."""
    if isinstance(tree, Mapping):
        if "state" in tree and isinstance(tree.get("param_groups"), list):
            yield prefix, tree
            return
        if any(isinstance(key, str) and key.startswith(_FLAT_GROUPS) for key in tree):
            yield prefix, tree
    if isinstance(tree, Mapping | list):
        for key, child in list(tree.items() if isinstance(tree, Mapping) else enumerate(tree)):
            yield from _optimizer_dicts(child, f"{prefix}{key}.")
