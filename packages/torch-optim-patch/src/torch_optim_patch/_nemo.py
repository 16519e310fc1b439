"""NeMo's entry point, which patches flashoptim's class. It saves the same format as `patch`."""

from collections.abc import Mapping
from functools import wraps
from typing import Any

import torch

from torch_optim_patch import _private
from torch_optim_patch._adapters.flashoptim import (
    BLOCK_SIZE,
    CODES,
    SCALES,
    as_scales,
    block_format,
)
from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._sharding.groups import params_of
from torch_optim_patch._sharding.shard import Shard, distribute_like, local_tensor
from torch_optim_patch._state import scales_format
from torch_optim_patch._state.fields import StatePlacement
from torch_optim_patch._state.quantization import BlockFormat
from torch_optim_patch._state.quantized_field import QuantizedField
from torch_optim_patch._state.scales_format import LAYOUT as STORED_LAYOUT
from torch_optim_patch._state.scales_format import SCALES as STORED_SCALES


def patch_flashoptim_uneven_shard_support(optimizer: object) -> None:
    """Let a flashoptim optimizer save uneven shards, and load them at any world size.

    This replaces NeMo's function of the same name. In new code, prefer `patch`, which also loads
    the sharded checkpoints that this function saves.

    It patches the optimizer's class, so call it once in each process, before saving or loading. A
    second call does nothing. The class's `load_state_dict` then raises `OptimizerStateError` for
    state
    that it cannot convert.

    Args:
        optimizer: A flashoptim optimizer. Any other object is left unchanged.

    Example:
        ```python
        import torch
        from torch_optim_patch import patch_flashoptim_uneven_shard_support

        # In real use this is, say, flashoptim.FlashAdamW. Any other optimizer is safe to pass.
        optimizer = torch.optim.AdamW(torch.nn.Linear(2, 2).parameters())
        patch_flashoptim_uneven_shard_support(optimizer)
        print(hasattr(optimizer, "_nemo_patched_uneven_shard"))  # False
        ```
    """
    cls: Any = type(optimizer)
    current = getattr(cls, _private.FLASHOPTIM_SAVE_HOOK, None)
    if current is None:
        return
    cls._nemo_patched_uneven_shard = True
    if current is _export_state:
        return
    setattr(cls, _private.FLASHOPTIM_SAVE_HOOK, staticmethod(_export_state))
    if not hasattr(cls, "quantized_state_spec"):
        return

    # A pre-hook would cover only one instance, while the patched save covers the class.
    load_state_dict = cls.load_state_dict

    @wraps(load_state_dict)
    def load_converted(self: Any, state_dict: dict[str, Any]) -> Any:
        return load_state_dict(self, _import_state_dict(self, state_dict))

    cls.load_state_dict = load_converted
    # `_import_state` quantizes instead. flashoptim's own method ignores a group's `quantize`, and
    # corrupts the scales of float32 parameters when there is also a bfloat16 one.
    setattr(cls, _private.FLASHOPTIM_LOAD_QUANTIZER, lambda self, state_dict: None)


def _export_state(state: dict[str, Any], param: Any) -> None:
    """Make one parameter's entry of a state dict independent of the world size, in place."""
    if not hasattr(param, "device_mesh"):
        return
    shape = local_tensor(param).shape
    for key, value in list(state.items()):
        if not isinstance(value, torch.Tensor) or hasattr(value, "to_local"):
            continue
        # Check the key first, because the scale of a one-element shard has the shard's shape.
        if key.endswith(SCALES) and hasattr(param, "to_local"):
            shard = Shard.of(param)
            stored = scales_format.store_scales(as_scales(state.pop(key)), shard, BLOCK_SIZE)
            state[key.removesuffix(SCALES) + STORED_SCALES] = stored
            state[STORED_LAYOUT] = scales_format.store_layout(shard.layout, stored.device)
        elif value.ndim and value.shape == shape and key != STORED_LAYOUT:
            state[key] = distribute_like(value, param)


def _import_state_dict(optimizer: Any, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a state dict to flashoptim's own form for this rank, changing neither argument."""
    entries = [(name, group) for group in state_dict["param_groups"] for name in group["params"]]
    params = params_of(optimizer)
    if len(entries) != len(params):
        raise OptimizerStateError(
            f"the state dict is for {len(entries)} parameters, and the optimizer has {len(params)}."
        )
    states, specs = dict(state_dict["state"]), optimizer.quantized_state_spec
    for (name, group), param in zip(entries, params, strict=True):
        quantized = group.get("quantize", optimizer.defaults["quantize"])
        try:
            if states.get(name):
                states[name] = _import_state(dict(states[name]), param, specs, quantized)
        except OptimizerStateError as error:
            raise OptimizerStateError(f"cannot load parameter {name!r}: {error}") from None
    return {**state_dict, "state": states}


def _import_state(
    state: dict[str, Any], param: torch.Tensor, specs: Mapping[str, Any], quantized: bool
) -> dict[str, Any]:
    record = state.pop(STORED_LAYOUT, None)
    for moment, spec in specs.items():
        _check_moment(state, moment, param)
        if moment not in state:
            codes, scales = _import_blocks(state, moment, record, param, block_format(spec))
        elif quantized:
            codes, scales = _quantize(local_tensor(state.pop(moment)).to(param.device), spec)
        else:
            continue
        # torch casts state to the parameter's dtype. flashoptim avoids that with this view.
        disguised = scales.view(torch.bfloat16) if param.dtype == torch.bfloat16 else scales
        state |= {moment + CODES: codes, moment + SCALES: disguised}
    return state


def _check_moment(state: Mapping[str, Any], moment: str, param: torch.Tensor) -> None:
    if moment in state and moment + STORED_SCALES in state:
        raise OptimizerStateError(
            f"it has {moment!r} both quantized and not. Give the optimizer the `quantize` and "
            "`compress_state_dict` that it was saved with."
        )
    values = local_tensor(state.get(moment, state.get(moment + CODES)))
    if values is None:
        raise OptimizerStateError(
            f"it has no {moment!r}. Check that the same optimizer saved it, and do not use "
            "flatten_optimizer_state_dict, which drops quantized state."
        )
    if values.shape != local_tensor(param).shape and (
        values.numel() or local_tensor(param).numel()
    ):
        raise OptimizerStateError(
            f"its {moment!r} has shape {tuple(values.shape)}, and this rank holds "
            f"{tuple(local_tensor(param).shape)}. Load it through set_optimizer_state_dict."
        )


def _quantize(values: torch.Tensor, spec: Any) -> Any:
    from flashoptim.optimizers import quantize

    with torch.cuda.device_of(values):  # Triton launches on the current GPU
        return quantize(
            values.contiguous(), signed=spec.signed, sqrt=spec.sqrt, softsign=spec.softsign
        )


def _import_blocks(
    state: dict[str, Any],
    moment: str,
    record: torch.Tensor | None,
    param: torch.Tensor,
    moment_format: BlockFormat,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return one moment's codes and scales for this rank's shard."""
    shard, codes = Shard.of(param), local_tensor(state[moment + CODES])
    native, stored = state.pop(moment + SCALES, None), state.pop(moment + STORED_SCALES, None)
    # DCP merges a full state dict into the optimizer's own, so both forms can be present. The
    # one that this optimizer writes is then the stale one.
    if stored is not None and record is not None and (native is None or shard.mesh is None):
        entry = {moment + CODES: state[moment + CODES], moment + STORED_SCALES: stored}
        if shard.mesh is not None:
            entry[moment + CODES] = shard.distribute(codes)
        placement = StatePlacement(shard, codes.device, codes.numel())
        loaded = QuantizedField(moment_format, codes.dtype, stored.dtype).load(
            moment, entry | {STORED_LAYOUT: record}, placement
        )
        return loaded.codes, loaded.scales
    if stored is None and native is not None:
        scales = as_scales(local_tensor(native))
        if len(scales) == moment_format.count(codes.numel()):
            return codes, scales
    raise OptimizerStateError(
        f"the scales of {moment!r} were made for other shards, by an unsharded or unpatched "
        "optimizer. Carry that state over with compress_state_dict=False on both sides."
    )
