"""Trials on meshes other than FSDP's own."""

from dataclasses import dataclass
from functools import cache

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from torch_optim_patch._sharding.shard import distribute_like
from torch_optim_patch._trial.training import FixedGradientModel, Trial, gradient


@cache
def two_by_two_mesh():
    """Each new mesh would open more process groups, which last as long as the rank."""
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def contiguous(tensor):
    """torch 2.7 leaves gaps in a short shard of columns, which flashoptim refuses."""
    return distribute_like(tensor.to_local().contiguous(), tensor)


def train_without_backward(trial, model, optimizer, steps):
    Trial.train(trial, model, optimizer, range(0))
    for step in steps:
        for p in model.parameters():
            full = gradient(p.shape, step).to(p.dtype)
            p.grad = contiguous(
                distribute_tensor(full, p.device_mesh, p.placements, src_data_rank=None)
            )
        optimizer.step()
        optimizer.zero_grad()
    return Trial.train(trial, model, optimizer, range(0))


@dataclass(frozen=True)
class OnTwoByTwo(Trial):
    """Four ranks: HSDP, or FSDP over tensor parallelism on the dimension `tp_dim`."""

    tp_dim: int | None = None

    def build(self, seed):
        model = FixedGradientModel(self.shapes, self.dtype, seed)
        mesh = two_by_two_mesh()
        if self.tp_dim is not None:
            for i, weight in enumerate(model.weights):
                sharded = distribute_tensor(weight.detach(), mesh["tp"], [Shard(self.tp_dim)])
                model.weights[i] = nn.Parameter(sharded)
        fully_shard(model, mesh=mesh if self.tp_dim is None else mesh["dp"])
        return model, self.make_optimizer(list(model.parameters()))

    def train(self, model, optimizer, steps):
        return train_without_backward(self, model, optimizer, steps)


@dataclass(frozen=True)
class ByColumns(Trial):
    """Tensor parallelism alone, on the last dimension."""

    def build(self, seed):
        model = FixedGradientModel(self.shapes, self.dtype, seed)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for i, weight in enumerate(model.weights):
            sharded = distribute_tensor(weight.detach(), mesh, [Shard(weight.ndim - 1)])
            model.weights[i] = nn.Parameter(contiguous(sharded))
        return model, self.make_optimizer(list(model.parameters()))

    def train(self, model, optimizer, steps):
        return train_without_backward(self, model, optimizer, steps)
