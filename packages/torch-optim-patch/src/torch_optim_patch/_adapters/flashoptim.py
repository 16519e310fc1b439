"""The adapter for flashoptim, which takes each DTensor's shard itself and keeps plain state."""

from typing import Any

import torch
from torch import Tensor

from torch_optim_patch import _private
from torch_optim_patch._adapters.base import Adapter, State
from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._sharding.shard import local_tensor
from torch_optim_patch._state.quantization import BlockFormat, Quantized

CODES, SCALES = "::quantized", "::scales"
BLOCK_SIZE = 32


class Flashoptim(Adapter):
    local_state = True
    separately = True

    def outline(self, param: Tensor, group: State) -> State:
        def meta(dtype: torch.dtype) -> Tensor:
            return torch.empty(param.shape, dtype=dtype, device="meta")

        state: State = {}
        specs = self.optimizer.quantized_state_spec
        for name, spec in specs.items():
            if not self._quantizes(group):
                state[name] = meta(param.dtype)
            elif _private.flashoptim_compresses(self.optimizer):
                codes = meta(torch.int8 if spec.signed else torch.uint8)
                state[name] = Quantized(codes, meta(torch.float16), block_format(spec))
            else:
                state[name] = meta(torch.float32)
        if (extra := _error_bytes(param, group)) > 0:
            state["error_bits"] = meta(torch.int8 if extra == 1 else param.dtype)
        if "exp_avg_sq" in specs:
            state["step"] = torch.tensor(0, device="cpu")
        return state

    def describe(self, state: State, param: Tensor) -> State:
        for name, spec in self.optimizer.quantized_state_spec.items():
            if hasattr(moment := state.get(name), "materialize"):
                compress = _private.flashoptim_compresses(self.optimizer)
                with torch.cuda.device_of(param):  # Triton launches on the current GPU
                    state |= state.pop(name).state_dict(name, allow_quantized=compress)
            if name + CODES in state and name + SCALES in state:
                codes, scales = state.pop(name + CODES), state.pop(name + SCALES)
                if isinstance(scales, Tensor):
                    if hasattr(scales, "to_local"):
                        codes, scales = local_tensor(codes), local_tensor(scales)
                    elif moment is None:
                        _check_origin(name, param)
                    scales = as_scales(scales)
                state[name] = Quantized(codes, scales, block_format(spec))
        # Neither NCCL nor gloo moves int16, so store its bits as flashoptim does.
        if getattr(state.get("error_bits"), "dtype", None) == torch.int16:
            state["error_bits"] = state["error_bits"].view(param.dtype)
        return state

    def restore(self, described: State, param: Tensor, group: State) -> State:
        for name, spec in self.optimizer.quantized_state_spec.items():
            if isinstance(value := described[name], Quantized):
                native = {name + CODES: value.codes, name + SCALES: value.scales}
            else:
                native = {name: value}
            with torch.cuda.device_of(param):
                described[name] = _private.flashoptim_moment(
                    native,
                    name,
                    spec,
                    try_quantize=self._quantizes(group),
                    storage_dtype=param.dtype,
                )
        if _error_bytes(param, group) == 2:
            described["error_bits"] = described["error_bits"].view(torch.int16)
        return described

    def _quantizes(self, group: State) -> bool:
        return bool(group.get("quantize", self.optimizer.defaults["quantize"]))


def as_scales(tensor: Tensor) -> Tensor:
    """Undo the bfloat16 view with which flashoptim hides float16 scales from torch's casts."""
    return tensor.view(torch.float16) if tensor.dtype == torch.bfloat16 else tensor


def block_format(spec: Any) -> BlockFormat:
    limit, dtype = (127, torch.int8) if spec.signed else (255, torch.uint8)

    def decode(codes: Tensor) -> Tensor:
        unit = codes.float() / limit
        return unit / (2 - unit.abs()) if spec.softsign else unit

    def encode(unit: Tensor) -> Tensor:
        warped = 2 * unit / (1 + unit.abs()) if spec.softsign else unit
        return (warped * limit + 0.5).floor().to(dtype)

    return BlockFormat("quantized", BLOCK_SIZE, decode, encode, root=spec.sqrt)


def _error_bytes(param: Tensor, group: State) -> int:
    """Return how many bytes of error correction flashoptim keeps for each element."""
    return int(group["master_bytewidth"]) - param.element_size()


def _check_origin(name: str, param: Tensor) -> None:
    """Raise if it matters which shards a plain vector of scales was computed for.

    The vector may come from an unsharded run, or hold several shards' scales end to end.
    """
    if hasattr(param, "to_local") and param.shape[1:].numel() % BLOCK_SIZE:
        raise OptimizerStateError(
            f"nothing says which shards the scales of {name!r} were made for, since an unpatched "
            "flashoptim saved them. Load its distributed checkpoint with LoadPlanner, or carry the "
            "state over with compress_state_dict=False."
        )
