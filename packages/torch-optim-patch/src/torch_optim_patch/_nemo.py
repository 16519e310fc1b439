"""NeMo's entry point, over the flashoptim adapter."""

from functools import wraps
from typing import Any

from torch_optim_patch import _flashoptim, _private


def patch_flashoptim_uneven_shard_support(optimizer: object) -> None:
    """Let a flashoptim optimizer save uneven shards, and load them at any world size.

    This patches the optimizer's class, so call it once in each process, before saving or loading.
    It does nothing for other optimizers, and nothing the second time.
    """
    cls: Any = type(optimizer)
    current = getattr(cls, _private.FLASHOPTIM_SAVE_HOOK, None)
    if current is None:
        return
    cls._nemo_patched_uneven_shard = True
    if current is _flashoptim.export_state:
        return
    setattr(cls, _private.FLASHOPTIM_SAVE_HOOK, staticmethod(_flashoptim.export_state))
    if not hasattr(cls, "quantized_state_spec"):
        return

    # Not a pre-hook: that would cover one instance, and the save side covers the class.
    load_state_dict = cls.load_state_dict

    @wraps(load_state_dict)
    def load_converted(self: Any, state_dict: dict[str, Any]) -> Any:
        return load_state_dict(self, _flashoptim.import_state_dict(self, state_dict))

    cls.load_state_dict = load_converted
    # The adapter quantizes instead. flashoptim's way ignores a group's `quantize`, and corrupts the
    # scales of float32 parameters when there is a bfloat16 one.
    setattr(cls, _private.FLASHOPTIM_LOAD_QUANTIZER, lambda self, state_dict: None)
