"""The stored form of block-quantized state, which keeps each library's own codes and scales."""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import pad

from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._sharding.layout import Layout, ceil_div
from torch_optim_patch._sharding.shard import Shard, full_tensor, local_tensor
from torch_optim_patch._state import quantization, scales_format
from torch_optim_patch._state.fields import Entry, Field, StatePlacement, check_shape, keys_of_field
from torch_optim_patch._state.quantization import BlockFormat, Quantized, SavedScales
from torch_optim_patch._state.scales_format import LAYOUT, SCALES


@dataclass(frozen=True)
class QuantizedField(Field):
    """A block-quantized tensor with one code for each element of the parameter.

    Besides the stored form, it loads full-precision values, and a `Quantized` that covers either
    the full parameter or this shard.
    """

    format: BlockFormat
    code_dtype: torch.dtype
    scale_dtype: torch.dtype

    def blank(self, name: str, placement: StatePlacement) -> Entry:
        shard = placement.shard
        if self.format.bits == 4:
            codes = placement.blank_vector(self._codes_shape(shard)[0], self.code_dtype)
        else:
            codes = shard.distribute(placement.blank(shard.shape, self.code_dtype))
        length = scales_format.stored_length(shard.layout, self.format.block_size)
        return {
            self._codes_key(name): codes,
            name + SCALES: placement.blank_vector(length, self.scale_dtype),
            LAYOUT: scales_format.store_layout(shard.layout, placement.device),
        }

    def keys(self, name: str) -> list[str]:
        return [self._codes_key(name), name + SCALES, LAYOUT]

    def zeros(self, placement: StatePlacement) -> Quantized:
        codes = placement.blank(placement.shard.shape, self.code_dtype)
        scales = codes.new_zeros(self.format.count(codes.numel()), dtype=self.scale_dtype)
        return self._for_optimizer(codes, scales, placement)

    def store(self, name: str, value: Any, placement: StatePlacement) -> Entry:
        shard, block_format = placement.shard, self.format
        if not isinstance(value, Quantized):  # the state predates the patch
            value = self.load(name, {name: value}, placement)
        if block_format.bits == 8:
            codes = shard.distribute(placement.trim(value.codes))
        elif _pairs_are_local(shard):
            (length,) = self._codes_shape(shard)
            codes = shard.distribute_vector(value.codes[: len(shard.vector_range(length))], length)
        else:
            unpacked = shard.distribute(quantization.unpack(value.codes, shard.shape))
            codes = shard.shard_vector(quantization.pack(full_tensor(unpacked)))
        scales = value.scales[: block_format.count(prod(shard.shape))]
        return {
            self._codes_key(name): codes,
            name + SCALES: scales_format.store_scales(scales, shard, block_format.block_size),
            LAYOUT: scales_format.store_layout(shard.layout, placement.device),
        }

    def check(self, name: str, entry: Entry, placement: StatePlacement) -> None:
        shard, value, keys = placement.shard, entry.get(name), keys_of_field(name, entry)
        if keys == [name]:
            if isinstance(value, Quantized):
                self._check_native(name, value, shard)
            else:
                check_shape(name, value, shard.layout.shape)
            return
        codes_key, scales_key = self._codes_key(name), name + SCALES
        if set(keys) != {codes_key, scales_key} or LAYOUT not in entry:
            raise OptimizerStateError(f"it has {keys}, and needs {self.keys(name)}.")
        saved = scales_format.load_layout(entry[LAYOUT], shard.layout.shape)
        length = scales_format.stored_length(saved, self.format.block_size)
        check_shape(codes_key, entry[codes_key], self._codes_shape(shard))
        check_shape(scales_key, entry[scales_key], (length,))

    def load(self, name: str, entry: Entry, placement: StatePlacement) -> Quantized:
        shard, block_format, value = placement.shard, self.format, entry.get(name)
        if isinstance(value, Tensor):
            values = shard.local_part(value).to(placement.device)
            return self._for_optimizer(
                *quantization.quantize(values, block_format, self.scale_dtype), placement
            )

        codes, saved = self._read(name, entry, placement)
        if shard.box not in saved.boxes:
            codes = self._unpack(codes, shard)
            blocks = quantization.reblock(codes, shard.box, saved, block_format, self.scale_dtype)
            return self._for_optimizer(*blocks, placement)
        scales = saved.scales[saved.boxes.index(shard.box)]
        scales = scales.to(placement.device, self.scale_dtype, copy=True)
        if placement.length == prod(shard.shape):
            return Quantized(codes, scales, block_format)
        return self._for_optimizer(self._unpack(codes, shard), scales, placement)

    @classmethod
    def dequantize(cls, value: Quantized, placement: StatePlacement) -> Tensor:
        """Convert a library's quantized value to full precision, placed like the parameter."""
        field, shard = cls(value.format, value.codes.dtype, torch.float32), placement.shard
        field._check_native("state", value, shard)
        codes, saved = field._read("", {"": value}, placement)
        values = quantization.dequantize(
            field._unpack(codes, shard), shard.box, saved, value.format
        )
        return shard.distribute(values)

    def _read(
        self, name: str, entry: Entry, placement: StatePlacement
    ) -> tuple[Tensor, SavedScales]:
        """Return this shard's codes, which may be packed, and the scales that belong to them."""
        shard, value = placement.shard, entry.get(name)
        if value is None:
            codes = entry[self._codes_key(name)]
            layout = scales_format.load_layout(entry[LAYOUT], shard.layout.shape)
            saved = scales_format.load_scales(
                entry[name + SCALES], layout, shard, self.format.block_size
            )
        elif self._is_shard(value, shard):
            saved = SavedScales([shard.box], [value.scales])
            return value.codes.to(placement.device, self.code_dtype), saved
        else:
            codes, saved = value.codes, value.scales
            if isinstance(saved, Tensor):
                saved = SavedScales(Layout(shard.layout.shape).boxes, [saved])
        if self.format.bits == 8:
            codes = shard.local_part(codes)
        elif _pairs_are_local(shard):
            codes = shard.local_vector(codes)
        else:
            codes = quantization.pack(
                shard.local_view(quantization.unpack(full_tensor(codes), shard.layout.shape))
            )
        return codes.to(placement.device, self.code_dtype), saved

    def _for_optimizer(self, codes: Tensor, scales: Tensor, placement: StatePlacement) -> Quantized:
        """Pad the codes and scales as the optimizer holds them, and pack 4-bit codes."""
        block_format = self.format
        if placement.length not in (None, codes.numel()):
            codes = placement.pad(codes, block_format.encode(torch.zeros(1, device="cpu")).item())
        scales = pad(scales, (0, block_format.count(codes.numel()) - len(scales)))
        return Quantized(
            quantization.pack(codes) if block_format.bits == 4 else codes, scales, block_format
        )

    def _unpack(self, codes: Tensor, shard: Shard) -> Tensor:
        return quantization.unpack(codes, shard.shape) if self.format.bits == 4 else codes

    def _check_native(self, name: str, value: Quantized, shard: Shard) -> None:
        found = value.format.name, value.format.block_size
        needed = self.format.name, self.format.block_size
        if found != needed:
            raise OptimizerStateError(f"its {name!r} has the format {found}, and needs {needed}.")
        elements = prod(shard.shape if self._is_shard(value, shard) else shard.layout.shape)
        if not self._is_shard(value, shard):
            check_shape(name, value.codes, self._codes_shape(shard))
        if isinstance(value.scales, Tensor):
            check_shape(f"{name}'s scales", value.scales, (self.format.count(elements),))

    def _is_shard(self, value: Quantized, shard: Shard) -> bool:
        """Return whether `value` covers this shard, rather than the full parameter."""
        elements = local_tensor(value.codes).numel() * 8 // self.format.bits
        is_plain = isinstance(value.scales, Tensor) and not isinstance(value.codes, DTensor)
        return is_plain and elements == prod(shard.shape)

    def _codes_key(self, name: str) -> str:
        return f"{name}::{self.format.name}"

    def _codes_shape(self, shard: Shard) -> tuple[int, ...]:
        shape = shard.layout.shape
        return shape if self.format.bits == 8 else (ceil_div(prod(shape), 2),)


def _pairs_are_local(shard: Shard) -> bool:
    """Return whether no byte of the full tensor's packed 4-bit codes spans two shards."""
    return not shard.layout.splits or shard.layout.matches_flat_chunks(2)
