"""The adapter for bitsandbytes' optimizers, whose kernels take only plain tensors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torch_optim_patch import _private
from torch_optim_patch._adapters.base import Adapter, State
from torch_optim_patch._errors import needs_gather_error
from torch_optim_patch._private import BITSANDBYTES_NEST as NEST
from torch_optim_patch._sharding.groups import param_positions, params_of
from torch_optim_patch._state.quantization import BlockFormat, Quantized

TAKES_NORMS = "takes each tensor's norm"

_BLOCK_SIZE = 256
_TABLES = {"1": "dynamic", "2": "udynamic"}
_STACKED = "state1_fast", "state1_slow"  # AdEMAMix stacks two averages in its first moment


class Bitsandbytes(Adapter):
    stepping = "local"
    separately = True
    starts_at_zero = True

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._positions: dict[Tensor, tuple[int, int]] = {}
        self._tables: dict[tuple[str, torch.device], Tensor] = {}
        self._paged_buffers: dict[tuple[Tensor, str], Tensor] = {}

    def outline(self, param: Tensor, group: State) -> State:
        from bitsandbytes.optim.optimizer import Optimizer2State

        config, values = self._config(param), torch.empty(param.shape, device="meta")
        stacked = self.optimizer.optimizer_name == "ademamix"
        names = list(_STACKED) if stacked else ["state1"]
        if isinstance(self.optimizer, Optimizer2State):
            names.append("state2")
        tensors: State = dict.fromkeys(names, values)
        if config["optim_bits"] == 8 and param.numel() >= config["min_8bit_size"]:
            for name in names:
                block_format = _format(self._table(_moment_number(name), torch.device("cpu")))
                tensors[name] = Quantized(values.to(torch.uint8), values, block_format)
        if config["max_unorm"] > 0:
            tensors["unorm_vec"] = torch.empty(1, device="meta")
        return {"step": 0, NEST: tensors}

    def describe(self, state: State, param: Tensor) -> State:
        tensors = dict(state.pop(NEST, {}))
        for key in self.optimizer.non_castable_tensor_keys & set(state):
            tensors[key] = state.pop(key)
        for number in _TABLES:
            name = f"state{number}"
            table, scales = tensors.pop(f"qmap{number}", None), tensors.pop(f"absmax{number}", None)
            if name not in tensors:
                continue
            moment = tensors.pop(name)
            if _is_paged(moment):  # a load overwrites that buffer, so no state dict may share it
                moment = moment.clone()
            if self.optimizer.optimizer_name == "ademamix" and number == "1":
                averages = zip(moment, [None, None] if scales is None else scales, strict=True)
                parts = dict(zip(_STACKED, averages, strict=True))
            else:
                parts = {name: (moment, scales)}
            for key, (values, scales) in parts.items():
                tensors[key] = (
                    values if table is None else Quantized(values, scales, _format(table))
                )
        return {**state, NEST: tensors}

    def restore(self, described: State, param: Tensor, group: State) -> State:
        state: State = {"step": int(described["step"]), **described[NEST]}
        for number in _TABLES:
            name = f"state{number}"
            keys = [key for key in (name, *_STACKED) if _moment_number(key) == number]
            parts = [state.pop(key) for key in keys if key in state]
            if not parts:
                continue
            if isinstance(parts[0], Quantized):
                state[f"absmax{number}"] = _stack([part.scales for part in parts])
                state[f"qmap{number}"] = self._table(number, param.device)
                parts = [part.codes for part in parts]
            state[name] = _stack(parts)
            if self.optimizer.is_paged:
                state[name] = self._in_paged_buffer(state[name], param, name, len(parts) > 1)
        return state

    def padded_length(self, param: Tensor, elements: int) -> int:
        return max(elements, 1)  # a kernel cannot be launched on an empty tensor

    @contextmanager
    def around_step(self, params: Mapping[Tensor, Tensor]) -> Iterator[None]:
        # bitsandbytes finds a user's overrides by the real parameter's identity and position.
        configs = {id(stand_in): self._config(real) for stand_in, real in params.items()}
        if self.stepping == "local" and self.takes_norms():
            raise needs_gather_error(self.optimizer, TAKES_NORMS, owners_suffice=True)
        self.optimizer.get_config = lambda _, index, group: configs[id(group["params"][index])]
        try:
            yield
        finally:
            del self.optimizer.get_config

    def takes_norms(self) -> bool:
        """Return whether the step takes the norm of any parameter, as LAMB's and LARS's do."""
        return any(self._config(param)["max_unorm"] > 0 for param in params_of(self.optimizer))

    def _config(self, param: Tensor) -> State:
        if not self.optimizer.initialized:
            self.optimizer.check_overrides()
        groups = self.optimizer.param_groups
        i, j = self._positions.get(param, (len(groups), 0))
        if i >= len(groups) or groups[i]["params"][j] is not param:
            self._positions = param_positions(self.optimizer)
            i, j = self._positions[param]
        config: State = self.optimizer.get_config(i, j, groups[i])
        return config

    def _table(self, number: str, device: torch.device) -> Tensor:
        if not self.optimizer.name2qmap:
            self.optimizer.fill_qmap()
        if (number, device) not in self._tables:  # each copy makes the host wait
            self._tables[number, device] = self.optimizer.name2qmap[_TABLES[number]].to(device)
        return self._tables[number, device]

    def _in_paged_buffer(self, values: Tensor, param: Tensor, name: str, stacked: bool) -> Tensor:
        """Copy a moment to its buffer. bitsandbytes never frees one, so each is allocated once."""
        buffer: Any = self._paged_buffers.get((param, name))
        if buffer is None:
            buffer = self.optimizer.state.get(param, {}).get(name)
        if not _is_paged(buffer) or (buffer.shape, buffer.dtype) != (values.shape, values.dtype):
            if stacked:
                buffer = _private.bitsandbytes_double_buffer(self.optimizer, values[0])
            else:
                buffer = self.optimizer.get_state_buffer(values, values.dtype)
        if not _is_paged(buffer):  # it pages only large tensors, and only for a GPU
            return values
        self._paged_buffers[param, name] = buffer
        return buffer.copy_(values)  # type: ignore[no-any-return]


def _is_paged(value: object) -> bool:
    return getattr(value, "is_paged", False)


def _moment_number(key: str) -> str:
    """Return "1" or "2" for a key such as "state2" or "state1_fast"."""
    return key[len("state")]


def _format(table: Tensor) -> BlockFormat:
    return BlockFormat.from_table("dynamic8", _BLOCK_SIZE, table)


def _stack(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.stack(parts)
