"""The optimizers that trials use."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from torch_optim_patch import _loader, _private
from torch_optim_patch._nemo import patch_flashoptim_uneven_shard_support
from torch_optim_patch._patch import patch
from torch_optim_patch._sharding.groups import params_of
from torch_optim_patch._sharding.shard import local_tensor
from torch_optim_patch._swap.plan import Gather


def flashoptim_on_cpu(
    params: Iterable[nn.Parameter], name: str = "FlashAdamW", patched: bool = True, **options: Any
) -> torch.optim.Optimizer:
    """Create a flashoptim optimizer whose real kernels run in Triton's interpreter."""
    _private.run_flashoptim_on_cpu()
    import flashoptim

    return _maybe_patch(getattr(flashoptim, name)(params, **{"lr": 0.01, **options}), patched)


@dataclass(frozen=True)
class OptimizerSpec:
    """A picklable factory for the optimizer `MODULE:CLASS`, which each rank calls."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    patched: bool = True
    gather: Gather = False
    device: str = "cpu"

    def __call__(self, params: Iterable[Any]) -> torch.optim.Optimizer:
        if self.name.startswith("flashoptim") and self.device == "cpu":
            _private.run_flashoptim_on_cpu()
        optimizer: torch.optim.Optimizer = _loader.load(self.name)(params, **self.arguments)
        return patch(optimizer, gather=self.gather) if self.patched else optimizer


def stand_in(params: Iterable[nn.Parameter], patched: bool = True) -> torch.optim.Optimizer:
    """Create the optimizer that the demo uses when flashoptim is not installed."""
    return _maybe_patch(ShardLocalMomentum(params, {"lr": 0.01}), patched)


def _maybe_patch(optimizer: torch.optim.Optimizer, patched: bool) -> torch.optim.Optimizer:
    if patched:
        patch_flashoptim_uneven_shard_support(optimizer)
    return optimizer


class ShardLocalMomentum(torch.optim.Optimizer):
    """SGD with momentum that, like flashoptim, keeps plain shards and wraps them when it saves."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for param in group["params"]:
                state, gradient = self.state[param], local_tensor(param.grad)
                state["momentum"] = 0.9 * local_tensor(state.get("momentum", 0)) + gradient
                local_tensor(param).sub_(state["momentum"], alpha=group["lr"])

    def state_dict(self) -> dict[str, Any]:
        result = super().state_dict()
        params = params_of(self)
        result["state"] = {index: dict(state) for index, state in result["state"].items()}
        for index, state in result["state"].items():
            self._wrap_state_as_dtensor(state, params[index])
        return result

    @staticmethod
    def _wrap_state_as_dtensor(state: dict[str, Any], param: DTensor) -> None:
        for key, shard in state.items():
            state[key] = DTensor.from_local(shard, param.device_mesh, param.placements)
