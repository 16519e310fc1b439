"""Reads another process's tensors with NIXL, over shared memory or RDMA."""

import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch

from tensor_registry._errors import RegistryError
from tensor_registry._network.wire import Region
from tensor_registry._tensors import forks, streams
from tensor_registry._tensors.chunks import is_row_major

READERS = 2
"""The number of threads that may read at once."""

_start_lock = threading.Lock()


def region(tensor: torch.Tensor) -> Region | None:
    """Return a tensor's address and CUDA device, or None if NIXL cannot read it in place."""
    if not (is_row_major(tensor) and tensor.numel() and (tensor.is_cpu or tensor.is_cuda)):
        return None
    return tensor.data_ptr(), tensor.device.index if tensor.is_cuda else None


def agent(role: str, *, is_local: bool) -> "Agent":
    """Return this process's cached agent for a role. Starting one takes half a second."""
    with _start_lock:
        return _agent(role, is_local, os.getpid())


@cache
def _agent(role: str, is_local: bool, _process: int) -> "Agent":
    return Agent(role, is_local)


class Agent:
    """A NIXL agent, with reference counts for the memory that is registered with it."""

    def __init__(self, role: str, is_local: bool) -> None:
        try:
            import nixl
        except ImportError as error:
            raise RegistryError(
                f"NIXL cannot be imported ({error}). Install tensor-registry's nixl extra."
            ) from error
        if "NIXL_LOG_LEVEL" not in os.environ:  # NIXL would log each step to standard output
            logging.getLogger("nixl").setLevel(logging.WARNING)
        # NIXL's own progress thread spins on a core, even when idle. `poll` does its work.
        modes = nixl.nixl_thread_sync_t
        locking = modes.NIXL_THREAD_SYNC_RW if role == "client" else modes.NIXL_THREAD_SYNC_STRICT
        config = nixl.nixl_agent_config(enable_prog_thread=False, backends=[], sync_mode=locking)
        settings = {"num_workers": str(READERS if role == "client" else 1)}
        if is_local:  # UCX listens on every interface unless it is told otherwise
            settings["engine_config"] = "NET_DEVICES=lo"
        with _failures():
            self._agent = nixl.nixl_agent(f"{role}-{secrets.token_hex(8)}", config)
            self._agent.create_backend("UCX", settings)
        forks.keep_in_children(self)
        self._reading = threading.Lock()
        self._lock = threading.Lock()
        self._registered: dict[tuple[Region, int], tuple[Any, int]] = {}

    def poll(self) -> None:
        with _failures():
            self._agent.get_new_notifs()

    def metadata(self) -> bytes:
        with _failures():
            return bytes(self._agent.get_agent_metadata())

    @contextmanager
    def registering(self, tensors: Collection[torch.Tensor]) -> Iterator[None]:
        """Register the tensors that have a region. Several pulls may register the same tensor.

        One of their GPUs is current in the block. UCX cannot use GPU memory in a thread with none.
        """
        streams.wait_for(tensors)  # NIXL knows nothing of streams
        with ExitStack() as stack:
            gpus = (tensor.device.index for tensor in tensors if tensor.is_cuda)
            stack.enter_context(streams.using_gpu(next(gpus, None)))
            for tensor in tensors:
                if where := region(tensor):
                    self._change_refcount((where, tensor.nbytes), 1)
                    stack.callback(self._change_refcount, (where, tensor.nbytes), -1)
            yield

    def _change_refcount(self, key: tuple[Region, int], change: int) -> None:
        (address, device), size = key
        with self._lock, streams.using_gpu(device), _failures():
            if key not in self._registered:
                block = address, size, device or 0, ""
                self._registered[key] = (
                    self._agent.register_memory([block], _memory_type(device)),
                    0,
                )
            handle, users = self._registered.pop(key)
            if users + change:
                self._registered[key] = handle, users + change
            else:
                self._agent.deregister_memory(handle)

    @contextmanager
    def reading_from(
        self, metadata: bytes, timeout: float
    ) -> Iterator[Callable[[Sequence[tuple[Region, Region, int]]], None]]:
        """Yield a function that reads a list of (to, from, size), all between two devices."""

        def read(moves: Sequence[tuple[Region, Region, int]]) -> None:
            deadline = time.monotonic() + timeout
            local = self._descriptors([(to, size) for to, _, size in moves])
            remote = self._descriptors([(origin, size) for _, origin, size in moves])
            (_, device), _, _ = moves[0]
            with streams.using_gpu(device), _failures():
                handle = self._agent.initialize_xfer("READ", local, remote, peer)
                try:
                    status = self._agent.transfer(handle)
                    while status == "PROC" and time.monotonic() < deadline:
                        status = self._agent.check_xfer_state(handle)
                finally:
                    handle.release()
            if status != "DONE":
                fault = f"stalled for {timeout:g} s" if status == "PROC" else "failed"
                raise RegistryError(f"a NIXL read {fault}.")

        # An agent knows one version of a peer's regions, so its pulls take turns.
        with self._reading:
            with _failures():
                peer = self._agent.add_remote_agent(metadata)
            try:
                yield read
            finally:
                with suppress(RegistryError), _failures():  # NIXL forgets a dead peer by itself
                    self._agent.remove_remote_agent(peer)

    def _descriptors(self, blocks: Sequence[tuple[Region, int]]) -> Any:
        listed = [(address, size, device or 0) for (address, device), size in blocks]
        return self._agent.get_xfer_descs(listed, _memory_type(blocks[0][0][1]))


def _memory_type(device: int | None) -> str:
    return "DRAM" if device is None else "VRAM"


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's exceptions have no common base class
        raise RegistryError(f"NIXL failed ({type(error).__name__}: {error}).") from error
