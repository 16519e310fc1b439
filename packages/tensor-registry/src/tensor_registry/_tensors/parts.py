"""Decomposes any kind of tensor or array into dense tensors that view its memory."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from tensor_registry import _private
from tensor_registry._introspect import safe_isinstance
from tensor_registry._tensors import streams

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
"""The dtypes between which a plain cast is meaningful. Narrower ones need scales."""

_COMPRESSED_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Parts(NamedTuple):
    """The dense tensors that make up one tensor or array."""

    tensors: Mapping[str, torch.Tensor]
    """The parts by name. A dense tensor is its own only part, with the name ""."""
    form: str | None = None
    """What a source and a target must have in common, beyond the parts' shapes and dtypes."""
    readonly_reason: str | None = None
    """Set if the parts are copies, so that writing to them would not change the original."""


def decompose(value: Any) -> Parts:
    """Return the dense parts of a tensor, storage or array.

    A wrapper subclass has no parts. It keeps its tensors in attributes, where the walk finds them.
    """
    if not safe_isinstance(value, torch.Tensor):
        if safe_isinstance(value, torch.UntypedStorage):
            return Parts({"": torch.empty(0, dtype=torch.uint8, device=value.device).set_(value)})
        return _array_parts(np.asarray(value))
    if type(value) in (torch.Tensor, nn.Parameter):
        return _tensor_parts(value)
    with _private.without_overrides():
        if value.layout == torch.jagged:
            return Parts({}, "a jagged tensor")
        if not _is_wrapper(value):
            return _tensor_parts(torch.Tensor.detach(value))
        form = f"{type(value).__name__} of {describe_tensor(value)}"
    return Parts({}, ", ".join([form, *_placements(value)]) if is_dtensor(value) else form)


def is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded if it is one
    return module is not None and safe_isinstance(tensor, module.DTensor)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_tensor(tensor: torch.Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as integers where possible, since every kernel copies those exactly."""
    if tensor.is_conj() or tensor.is_neg() or tensor.is_mkldnn:
        return tensor.detach()
    return tensor.detach().view(_INTEGERS.get(tensor.element_size(), tensor.dtype))


def _placements(tensor: Any) -> Iterator[str]:
    """Describe this rank's shard. Files store these words, so they are not torch's `repr`."""
    mesh = tensor.device_mesh
    ranks = mesh.get_coordinate() or [None] * mesh.ndim
    for placement, rank, size in zip(tensor.placements, ranks, mesh.shape, strict=True):
        if placement.is_replicate():
            yield "Replicate"
        elif placement.is_partial():
            yield f"Partial({placement.reduce_op}) {rank} of {size}"
        else:
            dim, blocks = _private.shard_dim_and_blocks(placement)
            shard = f"Shard({dim}) {rank} of {size}"
            yield f"{shard} in {blocks} blocks" if blocks > 1 else shard


def _is_wrapper(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided:
        return False
    try:
        tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return True
    return False


def _tensor_parts(tensor: torch.Tensor) -> Parts:
    layout = tensor.layout
    if tensor.is_nested:
        return Parts({str(i): row for i, row in enumerate(tensor.detach().unbind())}, "nested")
    if tensor.is_quantized:
        return _quantized_parts(tensor)
    if layout == torch.strided or tensor.is_mkldnn:
        return Parts({"": tensor})
    tensor, form = tensor.detach(), f"{layout} of {describe_tensor(tensor)}"
    if layout == torch.sparse_coo:
        if tensor.is_coalesced():
            form += ", coalesced"
        return Parts(_private.coo_parts(tensor), form)
    if layout in _COMPRESSED_ROWS:
        indices = {"crow_indices": tensor.crow_indices(), "col_indices": tensor.col_indices()}
    else:
        indices = {"ccol_indices": tensor.ccol_indices(), "row_indices": tensor.row_indices()}
    return Parts({**indices, "values": tensor.values()}, form)


def _quantized_parts(tensor: torch.Tensor) -> Parts:
    streams.wait_for([tensor])  # the parts are copied below, so pending writes must finish
    form = f"quantized {describe_tensor(tensor)}"
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        scales = torch.tensor(tensor.q_scale(), dtype=torch.float64, device="cpu")
        zero_points = torch.tensor(tensor.q_zero_point(), device="cpu")
    else:
        scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        form += f" along {tensor.q_per_channel_axis()}"
    parts = {"int_repr": tensor.int_repr(), "scales": scales, "zero_points": zero_points}
    return Parts(parts, form, "torch keeps a quantized tensor's scales out of reach")


def _array_parts(array: np.ndarray[Any, Any]) -> Parts:
    if array.dtype.hasobject or array.dtype.kind in "SUT":
        return Parts({})  # the walk enters object arrays, and strings are not copied
    if array.flags.writeable:
        try:
            return Parts({"": torch.from_numpy(array)})
        except (TypeError, ValueError):
            pass
    data = torch.tensor(np.frombuffer(array.tobytes(), np.uint8), device="cpu")
    reason = "the array is read-only, or torch cannot view its dtype or strides"
    return Parts({"": data}, f"array of {array.dtype}{list(array.shape)}", reason)
