"""Runs a function on real ranks, each in a process of its own."""

import gc
import multiprocessing
import tempfile
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

# Processes that fork from one warm parent start in a fraction of the time of spawned ones.
PROCESSES = multiprocessing.get_context("forkserver")

_ALWAYS_PRELOADED = ["pytest", "tensor_registry._network.server", "tensor_registry._diff"]
_PRELOADED_FOR = {
    "test_dtensor": "torch.distributed.fsdp",
    "test_broadcast": "torch.distributed.fsdp",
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
    _join_group(rank, world_size, folder, "cpu")
    while True:
        try:
            work, args = pipe.recv()
            pipe.send((work(rank, *args), None))
        except BaseException:  # pytest's own failures are not Exceptions
            pipe.send((None, traceback.format_exc()))


def on_ranks(world_size, work, *args, device="cpu"):
    """Call `work(rank, *args)` on new ranks, and raise what any rank raises."""
    # What the warm parent has imported may have started CUDA, which does not survive a fork.
    method = "forkserver" if device == "cpu" else "spawn"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _run_once, (world_size, folder, device, work, args), world_size, start_method=method
        )


def _run_once(rank, world_size, folder, device, work, args):
    _join_group(rank, world_size, folder, device)
    work(rank, *args)
    if dist.is_initialized():
        dist.barrier()
        if device == "cuda":  # in torch 2.7, gloo's destructor can deadlock on the GIL
            dist.destroy_process_group()


def _join_group(rank, world_size, folder, device):
    gc.freeze()  # collecting the parent's objects would copy their pages
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=world_size)
