"""Runs a function on real ranks, each in a process of its own."""

import gc
import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from .gpus import IS_SIMULATED

# Processes that fork from one warm parent start in a fraction of the time of spawned ones.
PROCESSES = multiprocessing.get_context("forkserver")

_ALWAYS_PRELOADED = ["pytest", "tensor_registry._network.server", "tensor_registry._diff"]
_PRELOADED_FOR = {
    "test_dtensor": "torch.distributed.fsdp",
    "test_broadcast": "torch.distributed.fsdp",
    "test_sync_ranks": "torch.distributed.fsdp",
    "test_checkpoint_ranks": "transformers.modeling_utils",
    "test_gpu_ranks": "torch.distributed.fsdp",
    "test_gpu_sync": "torch.distributed.fsdp",
    "torchao": "torchao.quantization",
    "test_pretrained": "transformers.modeling_utils",
}


def preload_for(items):
    """Have the warm parent import only the heavy libraries that the selected tests use."""
    needed = [
        module
        for word, module in _PRELOADED_FOR.items()
        if any(word in item.nodeid for item in items)
    ]
    PROCESSES.set_forkserver_preload(_ALWAYS_PRELOADED + needed)


class SharedRanks:
    """Groups of CPU ranks that start on first use, and then serve one test after another."""

    def __init__(self, folder):
        self._folder = folder
        self._groups = {}

    def run(self, world_size, work, *args):
        """Call `work(rank, *args)` on every rank, and return the results in order of rank."""
        if world_size not in self._groups:
            self._groups[world_size] = self._start(world_size)
        pipes = [pipe for _, pipe in self._groups[world_size]]
        results = {}
        try:
            for pipe in pipes:
                pipe.send((work, args))
            while len(results) < world_size:
                for pipe in wait([pipe for pipe in pipes if pipe not in results]):
                    results[pipe], failure = pipe.recv()
                    if failure:
                        pytest.fail(f"rank {pipes.index(pipe)} raised:\n{failure}", pytrace=False)
        except BaseException:
            self._stop(world_size)  # the other ranks may be stuck in a collective
            raise
        return [results[pipe] for pipe in pipes]

    def close(self):
        for world_size in list(self._groups):
            self._stop(world_size)

    def _start(self, world_size):
        folder, group = tempfile.mkdtemp(dir=self._folder), []
        for rank in range(world_size):
            pipe, child_pipe = PROCESSES.Pipe()
            arguments = rank, world_size, folder, child_pipe
            process = PROCESSES.Process(target=_serve_tests, args=arguments, daemon=True)
            process.start()
            child_pipe.close()
            group.append((process, pipe))
        return group

    def _stop(self, world_size):
        for process, pipe in self._groups.pop(world_size):
            process.kill()
            process.join()
            pipe.close()


def _serve_tests(rank, world_size, folder, pipe):
    _join_group(rank, world_size, folder, "gloo")
    while True:
        try:
            work, args = pipe.recv()
            pipe.send((work(rank, *args), None))
        except BaseException:  # pytest's own failures are not Exceptions
            pipe.send((None, traceback.format_exc()))


def on_ranks(world_size, work, *args, backend="gloo", environment=()):
    """Call `work(rank, *args)` on new ranks, and raise what any rank raises."""
    with tempfile.TemporaryDirectory() as folder:
        _start(world_size, _run_once, world_size, folder, backend, environment, work, args)


def in_a_new_process(work, *args):
    """Call `work(*args)` in a process that has used no GPU, and raise what it raises."""
    _start(1, _run_alone, work, args)


def _start(count, function, *args):
    # What the warm parent has imported may have started a real CUDA, which a fork does not keep.
    method = "spawn" if torch.cuda.device_count() and not IS_SIMULATED else "forkserver"
    torch.multiprocessing.start_processes(function, args, count, start_method=method)


def _run_alone(_, work, args):
    _settle()
    work(*args)


def _run_once(rank, world_size, folder, backend, environment, work, args):
    os.environ.update(environment)
    _join_group(rank, world_size, folder, backend)
    work(rank, *args)
    if dist.is_initialized():
        if backend == "nccl":  # unlike a barrier, this needs no rank's current GPU
            dist.destroy_process_group()
        else:  # in torch 2.7, gloo's destructor can deadlock on the GIL
            dist.all_reduce(torch.zeros(1, device="cpu"))


def _join_group(rank, world_size, folder, backend):
    _settle()
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=world_size)


def _settle():
    gc.freeze()  # collecting the parent's objects would copy their pages
    torch.set_num_threads(1)
