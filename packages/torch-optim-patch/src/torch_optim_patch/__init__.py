"""Optimizers that save, resume and reshard correctly under FSDP2."""

from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._nemo import patch_flashoptim_uneven_shard_support

__all__ = ["OptimizerStateError", "patch_flashoptim_uneven_shard_support"]
