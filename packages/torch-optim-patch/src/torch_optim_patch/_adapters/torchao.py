"""The adapter for torchao's 8-bit, 4-bit and fp8 Adam, whose moments are tensor subclasses.

torchao quantizes only a tensor that is a whole number of blocks, and judges by the shard's size.
Here the parameter's size decides, as in an unsharded run, and a shard that ends within a block is
padded for the step.
"""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torch_optim_patch import _private
from torch_optim_patch._adapters.base import Adapter, State
from torch_optim_patch._sharding.layout import ceil_div
from torch_optim_patch._sharding.shard import Shard, local_tensor
from torch_optim_patch._state.quantization import BlockFormat, Quantized

_MIN_ELEMENTS = 4096
_CODES = torch.empty(0, dtype=torch.uint8, device="meta")
_SCALES = torch.empty(0, dtype=torch.float32, device="meta")
_FP8 = torch.float8_e4m3fn


class Torchao(Adapter):
    stepping = "local"
    separately = True
    starts_at_zero = True

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._samples: dict[tuple[str, torch.device], Any] = {}

    def outline(self, param: Tensor, group: State) -> State:
        state: State = {"step": torch.tensor(0.0, device="cpu")}
        values = torch.empty(param.shape, dtype=param.dtype, device="meta")
        names = ["exp_avg", "exp_avg_sq"]
        if group["amsgrad"]:
            names.append("max_exp_avg_sq")
        for name in names:
            state[name] = values
            if self._quantizes(param):
                block_format = _format(self._zeros(name, torch.device("cpu")))
                state[name] = Quantized(_CODES, _SCALES, block_format)
        return state

    def describe(self, state: State, param: Tensor) -> State:
        for name, value in state.items():
            if hasattr(moment := local_tensor(value), "codes"):
                state[name] = Quantized(
                    moment.codes.view(torch.uint8), moment.scale, _format(moment)
                )
        return state

    def restore(self, described: State, param: Tensor, group: State) -> State:
        for name, value in described.items():
            if isinstance(value, Quantized):
                zeros, codes = self._zeros(name, param.device), value.codes
                arguments: list[Any] = [codes.view(zeros.codes.dtype), value.scales]
                if hasattr(zeros, "qmap"):
                    arguments += [zeros.qmap, zeros.signed]
                if value.format.bits == 4:
                    arguments.append(_unpacked_shape(codes, param))
                # Older releases take no dtype, and always report float32.
                if "dtype" in _parameters(zeros.__new__):
                    arguments.append(param.dtype)
                described[name] = type(zeros)(*arguments)
        return described

    def padded_length(self, param: Tensor, elements: int) -> int:
        if not self._quantizes(param):
            return elements
        block: int = self.optimizer.block_size
        return max(ceil_div(elements, block), 1) * block

    def _quantizes(self, param: Tensor) -> bool:
        return param.numel() >= _MIN_ELEMENTS and not param.numel() % self.optimizer.block_size

    def _zeros(self, name: str, device: torch.device) -> Any:
        if (name, device) not in self._samples:
            signed = name == "exp_avg"
            self._samples[name, device] = _private.torchao_zeros(self.optimizer, device, signed)
        return self._samples[name, device]


@cache
def _parameters(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)


def _unpacked_shape(codes: Tensor, param: Tensor) -> tuple[int, ...]:
    """Return the shape that the step sees: the shard's, the parameter's, or a padded vector's."""
    shapes = map(torch.Size, [Shard.of(param).shape, param.shape, [len(codes) * 2]])
    return next(shape for shape in shapes if shape.numel() == len(codes) * 2)


def _format(moment: Any) -> BlockFormat:
    if hasattr(moment, "qmap"):
        name = "dynamic4" if len(moment.qmap) == 16 else "dynamic8"
        return BlockFormat.from_table(name, moment.block_size, moment.qmap)
    # The codes are stored as bytes, since gloo cannot move fp8.
    return BlockFormat(
        "fp8",
        moment.block_size,
        decode=lambda codes: codes.view(_FP8).float(),
        encode=lambda values: values.to(_FP8).view(torch.uint8),
        peak=torch.finfo(_FP8).max,
    )
