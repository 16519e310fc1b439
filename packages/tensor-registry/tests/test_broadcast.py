"""`broadcast`, on real ranks."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tensor_registry import RegistryError, broadcast, diff
from tensor_registry._network import broadcast as module

from .places import COPIED, REFUSED, build
from .ranks import on_ranks


def copies_hidden_state(rank, name):
    model, read = build(COPIED[name], 1 if rank == 1 else 2)
    broadcast(model, 1)
    assert read().tolist() == build(COPIED[name], 1)[1]().tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", COPIED)
def test_state_is_copied_wherever_it_is(ranks, name):
    ranks.run(3, copies_hidden_state, name)


def raises_on_every_rank(rank, name):
    builder, path = REFUSED[name]
    model, _ = build(builder, 2 if rank == 2 else 1)  # only the last rank's model does not fit
    model.first = torch.tensor(rank)
    with pytest.raises(RegistryError, match=r"rank \d: .*was not changed") as refusal:
        broadcast(model)
    assert model.first == rank
    assert path in refusal.value.problems


@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSED)
def test_if_one_rank_does_not_fit_no_rank_changes(ranks, name):
    ranks.run(3, raises_on_every_rank, name)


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
    assert list(diff(model, make(1))) == (["['kv']"] if rank == 2 else [])


def a_replica_on_the_meta_device(rank):
    torch.manual_seed(0)
    expected, model = nn.Linear(2, 2), nn.Linear(2, 2, device="meta")
    model = model if rank else expected
    model.tp_rank = rank
    with pytest.raises(RegistryError, match=r"rank 1: (?s:.*)tp_rank"):
        broadcast(model, strict=True)
    assert model.weight.is_meta == (rank == 1)
    broadcast(model, strict=True, exclude="tp_rank")
    assert torch.equal(model.weight, expected.weight)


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world_size", "work"),
    [
        (3, buckets_and_groups),
        (2, a_replica_on_the_meta_device),
        (2, a_source_that_changes),
        (4, replicas_of_shards),
    ],
)
def test_on_ranks(ranks, world_size, work):
    ranks.run(world_size, work)


def a_source_that_dies(rank):
    if rank == 0:
        module._Collectives.broadcast_buckets = lambda *_, **__: os._exit(0)
    with pytest.raises(RegistryError, match=r"rank dies(?s:.*)incomplete"):
        broadcast([torch.ones(4)])
    os._exit(0)


@pytest.mark.slow
def test_a_source_that_dies():
    on_ranks(2, a_source_that_dies)


def test_broadcast_needs_a_process_group():
    with pytest.raises(RegistryError, match="init_process_group"):
        broadcast([])
