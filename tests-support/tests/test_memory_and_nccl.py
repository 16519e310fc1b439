"""The simulated GPUs' rules for pinned memory, and for the GPU that an NCCL group serves."""

import multiprocessing
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

pytestmark = pytest.mark.simulated


def in_processes(count, work, *args):
    multiprocessing.set_forkserver_preload(["pytest", "torch._dynamo", "torch.distributed.fsdp"])
    torch.multiprocessing.start_processes(work, args, count, start_method="forkserver")


def contexts():
    return list(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))


def join(rank, folder, backend="nccl", **options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = f"file://{folder}/store"
    dist.init_process_group(backend, store, timedelta(seconds=120), 2, rank, **options)


def _use_the_bound_gpu(rank, folder, backend, how):
    index = rank if how == "global rank" else rank + 2
    if how == "local rank":
        os.environ["LOCAL_RANK"] = str(index)
    device = torch.device("cuda", index)
    join(rank, folder, backend, device_id=device if how == "device_id" else None)
    assert (dist.group.WORLD.bound_device_id, contexts()) == (device, [index])
    torch.cuda.set_device(device)
    mesh = init_device_mesh("cuda", (1, 2))
    for group in None, dist.new_group([0, 1]), mesh.get_group(1):
        dist.all_reduce(total := torch.ones(1, device=device), group=group)
        assert total.item() == 2
        with pytest.raises(RuntimeError, match="is bound to device"):
            dist.all_reduce(torch.ones(1, device=f"cuda:{3 - index}"), group=group)
    dist.barrier()


@pytest.mark.parametrize(
    ("backend", "how"),
    [("nccl", "global rank"), ("nccl", "device_id"), ("cpu:gloo,cuda:nccl", "local rank")],
)
def test_a_group_serves_only_the_gpu_that_it_is_bound_to(tmp_path, backend, how):
    in_processes(2, _use_the_bound_gpu, tmp_path, backend, how)


def _use_any_gpu(rank, folder):
    os.environ["TORCH_DIST_USE_NCCL2"] = "0"
    join(rank, folder)
    assert (dist.group.WORLD.bound_device_id, contexts()) == (None, [])
    dist.all_reduce(total := torch.ones(1, device=f"cuda:{3 - rank}"))
    assert total.item() == 2
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        dist.all_reduce(torch.ones(1, device=f"cuda:{2 + rank}"))
    dist.barrier()


def test_an_earlier_torchs_group_serves_any_gpu_that_no_other_rank_has(tmp_path):
    in_processes(2, _use_any_gpu, tmp_path)


PINNING = {
    "pin": lambda: torch.ones(1).pin_memory(),
    "ask": lambda: torch.ones(1).is_pinned(),
}


def _pin_with(_, name, in_use):
    torch.ones(1).is_pinned()
    assert contexts() == []
    torch.cuda.current_device()  # it initializes CUDA, with no context
    for index in in_use:
        torch.ones(1, device=f"cuda:{index}")
    PINNING[name]()
    assert contexts() == (in_use or [0])
    if not os.fork():
        try:
            PINNING[name]()
        except RuntimeError:
            os._exit(0)
        os._exit(1)
    assert os.wait()[1] == 0


@pytest.mark.parametrize("in_use", [[], [2]])
@pytest.mark.parametrize("name", PINNING)
def test_pinned_memory_needs_a_context_and_fails_after_a_fork(name, in_use):
    in_processes(1, _pin_with, name, in_use)


def test_the_default_device_applies_to_the_factories_that_can_pin():
    with torch.device("cuda:1"):
        made = torch.empty(1), torch.zeros(1), torch.tensor(1)
    assert {str(tensor.device) for tensor in made} == {"cuda:1"}


def test_a_storage_that_is_freed_and_refilled_reports_its_size():
    tensor = torch.ones(4, device="cuda")
    for size in 0, 16:
        tensor.untyped_storage().resize_(size)
        assert (tensor.untyped_storage().nbytes(), tensor.untyped_storage().size()) == (size, size)
