"""Digests and copies of DTensors, on real ranks."""

import itertools
from functools import cache

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tensor_registry import RegistryError, copy, digest, scan

pytestmark = pytest.mark.slow


@cache
def mesh_of(shape):
    return init_device_mesh("cpu", shape)


def every_placement(rank, mesh_shape, shape):
    torch.manual_seed(0)
    mesh, full = mesh_of(mesh_shape), torch.randn(shape).bfloat16()
    choices = Shard(0), Shard(1), Shard(2), Replicate()
    for placements in itertools.product(choices, repeat=mesh.ndim):
        sharded = distribute_tensor(full, mesh, placements, src_data_rank=None)
        assert digest(sharded) == digest(full), placements


@pytest.mark.parametrize(
    "shape", [(8, 4, 4), (5, 3, 1), (1, 0, 2)], ids=["even", "uneven", "empty"]
)
@pytest.mark.parametrize("mesh_shape", [(4,), (2, 2)], ids=["1d", "2d"])
def test_the_digest_is_the_full_tensors(ranks, mesh_shape, shape):
    ranks.run(4, every_placement, mesh_shape, shape)


def large_and_transposed(rank):
    torch.manual_seed(0)
    large = torch.randn(900, 2001)
    sharded = distribute_tensor(large, mesh_of((2, 2)), [Replicate(), Shard(1)])
    assert digest(sharded.T) == digest(large.T)


def scalar(rank):
    replicated = distribute_tensor(torch.tensor(2.0), mesh_of((2, 2)))
    assert digest(replicated) == digest(torch.tensor(2.0))


def replicas_that_disagree(rank):
    local = torch.full([2], 1.0 if rank == 3 else 0.0)
    with pytest.raises(RegistryError, match="replicas"):
        digest(DTensor.from_local(local, mesh_of((2, 2)), [Shard(0), Replicate()]))


def partial_values(rank):
    with pytest.raises(RegistryError, match="partial"):
        digest(DTensor.from_local(torch.zeros(2), mesh_of((2, 2)), [Partial(), Shard(0)]))


def a_shard_of_the_wrong_shape(rank):
    local = torch.zeros(1 if rank == 3 else 2)
    tensor = DTensor.from_local(local, mesh_of((2, 2)), [Shard(0)] * 2, shape=(8,), stride=(1,))
    with pytest.raises(RegistryError, match="has shape" if rank == 3 else "another rank"):
        digest(tensor)


def fsdp_over_tensor_parallel(rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 12), nn.Linear(12, 5))
    expected = [digest(parameter) for parameter in model.parameters()]
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    assert [digest(parameter) for parameter in model.parameters()] == expected


def trained_fsdp_into_a_fresh_one(rank):
    mesh, x = init_device_mesh("cpu", (2,)), torch.ones(2, 5)
    source, target = (nn.Sequential(*(nn.Linear(5, 5) for _ in range(5))) for _ in "ab")
    for model in source, target:
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    source(x).sum().backward()
    torch.optim.SGD(source.parameters(), 0.1).step()
    assert len(scan(source)) == 10  # each shard, once
    copy(source, target)
    assert torch.equal(source(x), target(x))
    source.reshard()
    with pytest.raises(RegistryError, match="DTensor"):  # the target's root is still gathered
        copy(source, target)
    target.reshard()
    torch.optim.SGD(source.parameters(), 0.1).step()
    copy(source, target)
    assert torch.equal(source(x), target(x))


@pytest.mark.parametrize(
    ("world_size", "work"),
    [
        (4, large_and_transposed),
        (4, scalar),
        (4, replicas_that_disagree),
        (4, partial_values),
        (4, a_shard_of_the_wrong_shape),
        (4, fsdp_over_tensor_parallel),
        (2, trained_fsdp_into_a_fresh_one),
    ],
)
def test_on_ranks(ranks, world_size, work):
    ranks.run(world_size, work)
