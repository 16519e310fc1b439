"""The adapter for Prodigy, which is element-wise except for two sums that set its step size."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_optim_patch._adapters.base import Adapter, State
from torch_optim_patch._sharding.shard import Shard
from torch_optim_patch._state.fields import Sampled


class Prodigy(Adapter):
    stepping = "local"
    lazy_options = ("d_denom", "d_hat")

    def outline(self, param: Tensor, group: State) -> State:
        values = torch.empty(param.shape, dtype=param.dtype, device="meta")
        sampled = Sampled(param.dtype, group["slice_p"])
        state = {"step": 0, "s": sampled, "p0": sampled, "exp_avg_sq": values}
        return state | {"exp_avg": values} if group["betas"][0] > 0 else state

    @contextmanager
    def around_step(self, params: Mapping[Tensor, Tensor]) -> Iterator[None]:
        if self.stepping != "local":
            yield
            return
        shards = {id(stand_in): Shard.of(real) for stand_in, real in params.items()}
        group = self.optimizer.param_groups[0]
        # With this option on, Prodigy would all-reduce the sums a second time.
        fsdp_in_use, group["fsdp_in_use"] = group["fsdp_in_use"], False
        try:
            with _AcrossShards(shards):
                yield
        finally:
            group["fsdp_in_use"] = fsdp_in_use


class _AcrossShards(TorchFunctionMode):
    """Makes Prodigy's sums and strided slices span all shards of the last parameter used."""

    def __init__(self, shards: dict[int, Shard]) -> None:
        super().__init__()
        self._shards = shards
        self._current: Shard | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], torch.nn.Parameter):
            self._current = self._shards.get(id(args[0]))
        if (shard := self._current) is not None:
            if func is Tensor.item:
                return shard.sum_over_shards(args[0].float()).item()
            if func is Tensor.any:  # Prodigy asks this only to save memory
                return True
            if func is Tensor.__getitem__ and (step := getattr(args[1], "step", None) or 1) > 1:
                return shard.sample(args[0], step)
        return func(*args, **(kwargs or {}))
