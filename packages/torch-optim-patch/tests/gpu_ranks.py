"""Starts one NCCL rank on each GPU, and holds what the tests on those ranks share."""

import gc
import multiprocessing
import os
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from toolkit_testing import simulated_gpu
from torch_optim_patch._trial import ranks
from torch_optim_patch._trial.training import FixedGradientModel, Trial


class Nccl:
    """How a `RankPool` starts ranks on GPUs."""

    @staticmethod
    @contextmanager
    def starting():
        if simulated_gpu.is_enabled():
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(ranks.PRELOAD)
            yield context
            return
        # They are spawned, since the CPU ranks' warm parent interprets Triton's kernels.
        with mock.patch.dict(os.environ):
            for name in "TRITON_INTERPRET", "TORCHDYNAMO_DISABLE":
                os.environ.pop(name, None)
            yield multiprocessing.get_context("spawn")

    @staticmethod
    def join(world_size, store_path, rank):
        gc.freeze()
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.cuda.set_device(rank)
        dist.init_process_group(
            "nccl", f"file://{store_path}", timedelta(minutes=10), world_size, rank
        )


@dataclass(frozen=True)
class Offloaded(Trial):
    """A trial whose shards, gradients and state are on the CPU, while its mesh is of GPUs."""

    def build(self, seed):
        model = FixedGradientModel(self.shapes, self.dtype, seed)
        mesh = init_device_mesh("cuda", (dist.get_world_size(),))
        fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy())
        return model, self.make_optimizer(list(model.parameters()))


def with_default_device(device, function, *args):
    with torch.device(device):
        return function(*args)


def give_gradients(optimizer):
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = param.detach().sin()


def count_syncs(function):
    """Return how many times the call makes the host wait for a GPU."""
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            function()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def peak_bytes(function):
    """Return the most memory that the call adds on the current GPU."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before
