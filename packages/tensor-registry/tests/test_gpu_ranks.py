"""`broadcast` and the digests of DTensors, on groups that serve GPUs."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tensor_registry import RegistryError, broadcast, copy, digest
from tensor_registry._checksum import gpu

from . import gpus
from .gpus import MIB, assert_equal, contexts, count_syncs, expected, extra_memory, model, noise
from .ranks import on_ranks

MIXED = "cpu:gloo,cuda:nccl"
UNBOUND = {"TORCH_DIST_USE_NCCL2": "0"}  # a group then takes any GPU, as in earlier torch releases


def on_gpus(world_size, work, *args, backend="nccl", **options):
    on_ranks(world_size, _with_a_fast_kernel, work, *args, backend=backend, **options)


def _with_a_fast_kernel(rank, work, *args):
    gpus.skip_the_interpreter(pytest.MonkeyPatch())
    work(rank, *args)


def broadcast_and_digest(rank, device):
    """It never sets the current GPU."""
    device = device.format(rank=rank)
    before, ours = contexts(), model(rank, device)
    broadcast(ours)
    assert_equal(ours, model(0, "cpu"))
    mesh = DeviceMesh.from_group(dist.group.WORLD, torch.device(device).type)
    full = ours[1][:, :1000]
    for dim in 0, 1:
        shard = full.chunk(mesh.size(), dim)[rank]
        assert digest(DTensor.from_local(shard, mesh, [Shard(dim)])) == expected(full)
    with pytest.raises(RegistryError, match="rank 0: "):
        broadcast(ours, exclude=5 if rank == 0 else ())  # it fails before the model is scanned
    assert torch.cuda.current_device() == 0
    assert contexts() == (before if device == "cpu" else [rank])


@pytest.mark.parametrize(
    "world_size", [pytest.param(count, marks=pytest.mark.gpus(count)) for count in (1, 2)]
)
def test_a_group_that_is_bound_to_a_gpu(world_size):
    on_gpus(world_size, broadcast_and_digest, "cuda:{rank}")


@pytest.mark.gpus(2)
@pytest.mark.parametrize(
    ("backend", "device"),
    [("nccl", "cuda:{rank}"), (MIXED, "cuda:{rank}"), (MIXED, "cpu"), ("gloo", "cuda:{rank}")],
)
def test_no_gpu_but_the_models_is_used(backend, device):
    on_gpus(2, broadcast_and_digest, device, backend=backend, environment=UNBOUND)


def models_anywhere(rank):
    torch.cuda.set_device(rank)
    torch.set_default_device("cuda")
    for devices in ["cpu", "cpu"], ["cpu", "cuda"], ["cuda", "cpu"], ["cuda", "cuda"]:
        ours = model(rank, devices[rank])
        ours.append(torch.tensor(rank, device="cpu"))
        broadcast(ours, 1)
        assert_equal(ours, [*model(1, "cpu"), torch.tensor(1)])
    ours = model(rank, f"cuda:{1 - rank}") + model(rank, "cuda")
    broadcast(ours)
    assert_equal(ours, model(0, "cpu") * 2)

    full = noise(60, "cpu").view(6, 10)
    for kind in "cpu", "cuda":
        mesh = DeviceMesh.from_group(dist.group.WORLD, kind)
        sharded = DTensor.from_local(full.chunk(2)[rank], mesh, [Shard(0)])
        assert digest(sharded) == expected(full)


@pytest.mark.gpus(2)
@pytest.mark.parametrize(
    ("backend", "environment"),
    [("nccl", {}), ("nccl", UNBOUND), (MIXED, {})],
    ids=["bound", "unbound", "mixed"],
)
def test_models_on_any_devices_with_a_gpu_as_the_default(backend, environment):
    on_gpus(2, models_anywhere, backend=backend, environment=environment)


def costs_do_not_grow(rank):
    torch.cuda.set_device(rank)
    gpu.SCRATCH_BYTES = 2 * MIB
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    digest(noise(2 * MIB))  # the kernel's first use has costs of its own

    def calls(size):
        data = noise(size, seed=rank).view(torch.int32).view(-1, 1024)
        yield partial(broadcast, [data])
        yield partial(broadcast, [data[:, 1:]])
        for dim in 0, 1:
            yield partial(digest, DTensor.from_local(data, mesh, [Shard(dim)]))

    for small, large in zip(calls(2 * MIB), calls(36 * MIB), strict=True):
        assert count_syncs(small) == count_syncs(large), small
        assert extra_memory(large) < 24 * MIB, small


@pytest.mark.gpus(2)
@pytest.mark.parametrize("backend", ["nccl", MIXED])
def test_host_syncs_and_memory_do_not_grow_with_a_tensor(backend):
    on_gpus(2, costs_do_not_grow, backend=backend)


def one_rank_has_no_memory(rank):
    torch.cuda.set_device(rank)
    broadcast([torch.zeros(1, device="cuda")])  # NCCL's first use takes memory too
    ours = [torch.full([8 * MIB], rank, dtype=torch.int16, device="cuda")[::2] for _ in range(2)]
    if rank == 1:
        torch.cuda.empty_cache()
        limit = torch.cuda.memory_reserved() + 4 * MIB
        total = torch.cuda.get_device_properties(rank).total_memory
        torch.cuda.set_per_process_memory_fraction(limit / total)
    with pytest.raises(RegistryError, match=r"rank 1: .*out of memory") as failure:
        broadcast(ours)
    assert "incomplete" not in str(failure.value)
    assert ours[0][0].item() == rank


@pytest.mark.gpus(2)
def test_if_one_rank_has_no_memory_for_a_bucket_all_raise():
    on_gpus(2, one_rank_has_no_memory)


def layers(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 12), nn.Linear(12, 5))


def fsdp(rank):
    torch.cuda.set_device(rank)
    mesh = init_device_mesh("cuda", (2,))
    for policy in OffloadPolicy(), CPUOffloadPolicy():
        source, target = (fully_shard(layers(n), mesh=mesh, offload_policy=policy) for n in (0, 1))
        source(torch.ones(2, 7, device="cuda")).sum().backward()
        copy(source, target)
        assert list(map(digest, target.parameters())) == list(map(expected, layers(0).parameters()))


@pytest.mark.gpus(2)
def test_fsdp_with_and_without_cpu_offload():
    on_gpus(2, fsdp)


def every_placement(rank):
    """Each shard is digested on its GPU, in chunks of less than a row and of several rows."""
    torch.cuda.set_device(rank)
    gpu.CHUNK_BYTES, gpu.SHORT_BYTES = 0, 16 if gpus.IS_SIMULATED else gpu.SHORT_BYTES
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
    full = noise(2 * 5 * 7 * 3).view(torch.bfloat16).view(5, 7, 3)
    choices = Shard(0), Shard(1), Shard(2), Replicate()
    for gpu.SCRATCH_BYTES in 16, 100:
        for placements in ((a, b) for a in choices for b in choices):
            sharded = distribute_tensor(full, mesh, placements, src_data_rank=None)
            assert digest(sharded) == expected(full), placements
        ours = layers(0)
        parallelize_module(ours, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        fully_shard(ours, mesh=mesh["dp"])
        assert list(map(digest, ours.parameters())) == list(map(expected, layers(0).parameters()))


@pytest.mark.gpus(4)
def test_every_placement_on_a_mesh_of_two_dimensions():
    on_gpus(4, every_placement)
