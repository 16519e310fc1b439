"""`broadcast`, and the digests of DTensors, on real ranks."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tensor_registry import RegistryError, broadcast, copy, diff, digest, scan
from tensor_registry._network import broadcast as module

from .places import COPIED, REFUSED, build
from .ranks import on_ranks


def every_place(rank):
    for builder in COPIED.values():
        model, read = build(builder, 1 if rank == 1 else 2)
        broadcast(model, 1)
        assert read().tolist() == build(builder, 1)[1]().tolist(), builder
    for builder, path in REFUSED.values():
        model, _ = build(builder, 2 if rank == 2 else 1)  # only the last rank cannot take it
        model.first = torch.tensor(rank)
        with pytest.raises(RegistryError, match=r"rank \d: .*was not changed") as refusal:
            broadcast(model)
        assert model.first == rank
        assert path in refusal.value.problems


def buckets_and_groups(rank):
    def make(seed):
        torch.manual_seed(seed)
        large = torch.rand(3000, 2000)
        large = large.T.contiguous().T if rank == 2 else large
        small = [torch.rand(300_001).to(dtype) for dtype in [torch.half, torch.double] * 8]
        return {"small": small, "large": large, "kv": torch.rand(1 + seed), "last": torch.rand(3)}

    group, model = dist.new_group([1, 2]), make(rank)
    if rank == 0:
        with pytest.raises(RegistryError, match="not in the group"):
            broadcast(model, 1, group)
        return
    broadcast(model, 1, group, exclude="['kv']" if rank == 2 else ())
    assert list(diff(model, make(1))) == ["['kv']"] * (rank == 2)


def a_source_that_changes(rank):
    model, move = [torch.full([4], rank)], module._Collectives.broadcast_buckets
    with pytest.MonkeyPatch.context() as patch:
        if rank == 0:
            patch.setattr(
                module._Collectives,
                "broadcast_buckets",
                lambda *a, **k: (move(*a, **k), model[0].add_(5)),
            )
        with pytest.raises(RegistryError, match=r"source changed.*incomplete"):
            broadcast(model)
    broadcast(model)
    assert model[0].tolist() == [5] * 4


def a_source_that_dies(rank):
    if rank == 0:
        module._Collectives.broadcast_buckets = lambda *_, **__: os._exit(0)
    with pytest.raises(RegistryError, match=r"rank dies(?s:.*)incomplete"):
        broadcast([torch.ones(4)])
    os._exit(0)


def whole_digests(rank):
    torch.manual_seed(0)
    choices = Shard(0), Shard(1), Shard(2), Replicate()
    for mesh in init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2)):
        for shape in (8, 4, 4), (5, 3, 1), (1, 0, 2):
            whole = torch.randn(shape).bfloat16()
            for placements in itertools.product(choices, repeat=mesh.ndim):
                sharded = distribute_tensor(whole, mesh, placements, src_data_rank=None)
                assert digest(sharded) == digest(whole), (shape, placements)
    large = torch.randn(900, 2001)
    assert digest(distribute_tensor(large, mesh, [Replicate(), Shard(1)]).T) == digest(large.T)
    assert digest(distribute_tensor(torch.tensor(2.0), mesh)) == digest(torch.tensor(2.0))

    local = torch.full([2], float(rank == 3))
    for tensor, cause in (
        (DTensor.from_local(local, mesh, [Shard(0), Replicate()]), "replicas"),
        (DTensor.from_local(local, mesh, [Partial(), Shard(0)]), "partial"),
        (
            DTensor.from_local(local[rank // 3 :], mesh, [Shard(0)] * 2, shape=(8,), stride=(1,)),
            "has shape" if rank == 3 else "another rank",
        ),
    ):
        with pytest.raises(RegistryError, match=cause):
            digest(tensor)


def fsdp_over_tensor_parallel(rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 12), nn.Linear(12, 5))
    expected = [digest(parameter) for parameter in model.parameters()]
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    assert [digest(parameter) for parameter in model.parameters()] == expected


def replicas_of_shards(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard"))
    torch.manual_seed(rank // 2)
    model = fully_shard(nn.Linear(5, 5), mesh=mesh)
    broadcast(model, rank % 2, mesh.get_group("replica"))
    torch.manual_seed(0)
    assert torch.equal(model.weight.full_tensor(), nn.Linear(5, 5).weight)
    with pytest.raises(RegistryError, match=r"Shard\(0\) 0 of 2 in the source"):
        broadcast(model)
    with pytest.raises(RegistryError, match="get_group"):
        broadcast(model, group=mesh)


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
        (3, every_place),
        (3, buckets_and_groups),
        (2, a_source_that_changes),
        (2, a_source_that_dies),
        (2, trained_fsdp_into_a_fresh_one),
        (4, whole_digests),
        (4, fsdp_over_tensor_parallel),
        (4, replicas_of_shards),
    ],
)
def test_on_ranks(world_size, work):
    on_ranks(world_size, work)


def test_broadcast_needs_a_process_group():
    with pytest.raises(RegistryError, match="init_process_group"):
        broadcast([])
