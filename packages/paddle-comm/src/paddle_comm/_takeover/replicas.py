"""Warns when the copies of a parameter drift apart under fleet's tensor parallelism.

The backend gives every rank the same bits, so copies stay equal in a model that is right. One that
fails to sum a gradient over the ranks would otherwise train wrongly with no sign.
"""

import warnings
import zlib
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import paddle.distributed as dist

from paddle_comm._private import wrap
from paddle_comm._takeover.patching import module

_MAX_NAMES = 4

_steps: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def install() -> None:
    owner = module("fleet.meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer")
    wrap(owner.HybridParallelOptimizer._step, _step)


def _step(step: Callable[..., None], optimizer: Any, parameters: list[Any]) -> None:
    step(optimizer, parameters)
    group = optimizer._hcg.get_model_parallel_group()
    count = _steps[optimizer] = _steps.get(optimizer, 0) + 1
    if group.nranks == 1 or count.bit_count() > 1:  # So it costs little: steps 1, 2, 4, 8...
        return
    if sharding := optimizer._hcg.get_sharding_parallel_group().process_group:
        sharding.synchronize()  # The new values may still be on their way.
    copies = [p for p in parameters if not (p.is_distributed or getattr(p, "no_sync", False))]
    sums = [zlib.crc32(p.numpy().tobytes()) if p._is_initialized() else 0 for p in copies]
    by_rank: list[list[int]] = []
    dist.all_gather_object(by_rank, sums, group)
    names = [
        f"{parameter.name} {list(parameter.shape)}"
        for parameter, *values in zip(copies, *by_rank, strict=False)
        if len(set(values)) > 1
    ]
    if names:
        warnings.warn(
            f"training differs from the serial model's: {len(names)} parameters that ranks "
            f"{group.ranks} replicate now differ between them, such as "
            f"{', '.join(names[:_MAX_NAMES])}. Sum their gradients over those ranks if each rank "
            "applies them to its own shard, and give the ranks the same inputs and dropout seed.",
            RuntimeWarning,
            stacklevel=1,
        )
