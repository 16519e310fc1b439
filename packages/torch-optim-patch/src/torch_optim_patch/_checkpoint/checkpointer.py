"""The patched `state_dict` and `load_state_dict` of one optimizer that takes its own steps."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_optim_patch._checkpoint import save
from torch_optim_patch._checkpoint.attributes import WrapperState
from torch_optim_patch._checkpoint.keys import global_state_param
from torch_optim_patch._checkpoint.load import Loader, OnMissing
from torch_optim_patch._checkpoint.saver import Saver
from torch_optim_patch._probe import dry_run, global_state
from torch_optim_patch._probe.schema import Schemas
from torch_optim_patch._sharding.groups import param_positions
from torch_optim_patch._state.fields import BLANK, Entry


class Checkpointer(Saver):
    """Saves state whose keys and shapes are predicted, so that no step has to create it first."""

    def __init__(self, schemas: Schemas, wrappers: dict[str, WrapperState]) -> None:
        super().__init__(schemas, wrappers)
        self.loads = 0
        self._is_cache: dict[str, bool] = {}
        self._positions: dict[Tensor, tuple[int, int]] = {}
        self._temporary_options: list[tuple[Entry, str]] = []

    def state_dict(self, *, whole_wrappers: bool) -> dict[str, Any]:
        self.forget_load()
        return save.export(self.schemas, self._attributes(whole_wrappers))

    def prepare_load(
        self, read: Callable[[], Any], *, whole_wrappers: bool, on_missing: OnMissing
    ) -> Callable[[], None]:
        outline = self.outline
        self.forget_load()
        self.schemas.cloner.record_new_groups()
        loader = Loader(self.schemas, self._sources(), outline, on_missing)
        install = loader.prepare(read, self._attributes(whole_wrappers))
        self.loads += 1
        return install

    def is_elsewhere(self, param: Tensor) -> bool:
        return self.schemas.is_elsewhere(param)

    def stored_keys(self, param: Tensor) -> list[str]:
        """Return the keys that a parameter's entry may have in the state dict that is being loaded.

        A wrapper that flattens state dicts, as torchtitan's does, passes on only the keys that
        `optimizer.state` and the groups already have. So the group gets its missing options here.
        """
        self._positions = self._positions or param_positions(self.optimizer)
        group_index, index = self._positions[param]
        group, schema = (
            self.optimizer.param_groups[group_index],
            self.schemas.of(group_index, index),
        )
        outline, is_first = self.outline, param is global_state_param(self.optimizer)
        saved_options = outline.options.get(group_index, ()) if outline else ()
        for key in sorted({*schema.lazy_options, *saved_options} - group.keys()):
            group[key] = BLANK
            self._temporary_options.append((group, key))
        if outline and param in outline.keys:
            return outline.keys[param]
        keys = save.predicted_keys(schema, with_global_state=is_first)
        if is_first:
            keys += self._attributes(whole_wrappers=False).get(param, {})
        return keys

    def has_stock_form(self) -> bool:
        """Return whether the optimizer, unpatched, would load all that this object saves."""
        schemas, first = self.schemas, dry_run.trainable(self.optimizer)[:1]
        if schemas.adapter.local_state or schemas.plan.stepping != "distributed":
            return False
        shared = schemas.of(*first[0][:2]).global_schema if first else None
        return not (shared and shared.fields) and not self._own_attributes()

    def forget_load(self) -> None:
        super().forget_load()
        self._positions = {}
        while self._temporary_options:
            group, key = self._temporary_options.pop()
            group.pop(key, None)

    def _own_attributes(self) -> list[str]:
        first = dry_run.trainable(self.optimizer)[:1]
        if not first or self.schemas.adapter.local_state:
            return []
        schema = self.schemas.of(*first[0][:2])
        if schema.is_unknown:  # nothing shows what a step changes, so any tensor may be state
            found = global_state.tensor_attributes(self.optimizer)
            return global_state.complex_attributes(self.optimizer, found)
        for name in set(schema.complex_attributes) - self._is_cache.keys():
            self._is_cache[name] = dry_run.is_only_a_cache(self.schemas.cloner, name)
        return [name for name in schema.complex_attributes if not self._is_cache[name]]
