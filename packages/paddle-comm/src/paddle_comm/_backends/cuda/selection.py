"""Selects the CUDA kernels or NCCL. After each step, the ranks check that all of them succeeded."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import paddle
from paddle.distributed.communication.group import Group

from paddle_comm._backends.cuda.kernels import Gpu, Kernels
from paddle_comm._backends.cuda.library import MAX_RANKS, Endpoint, Geometry, load
from paddle_comm._backends.cuda.self_check import compare_with_nccl
from paddle_comm._backends.nccl import NcclBackend
from paddle_comm._backends.rendezvous import all_gather_json, read_setting
from paddle_comm._errors import CommError
from paddle_comm._native import SharedMemory

# The build installs the library beside the extension module.
LIBRARY = Path(inspect.getfile(SharedMemory)).with_name("libpaddle_comm_cuda.so")
GEOMETRY = Geometry()
SELF_CHECK_SECONDS = 10.0
# An error is sent to the other ranks, so it must fit in a message.
_MAX_ERROR_LENGTH = 300


class Selection(NamedTuple):
    """The backend for a communicator's GPU tensors."""

    kernels: Kernels | None = None
    """The CUDA kernels, or None if all calls go to NCCL."""
    reason: str = ""
    """The reason why the kernels are not used."""
    is_fallback: bool = False
    """Whether the kernels were requested and should have worked, but did not."""


class _FallbackError(Exception):
    """The kernels are unusable. Every rank raises this with the same message."""


def select(group: Group, host_count: int, timeout: float) -> Selection:
    """Select the GPU backend. This is a collective, and after a fallback every rank warns."""
    if (gpu := _gpu_of(group)) is None:
        return Selection(reason="the group does not use NCCL on a GPU")
    setting = read_setting("PADDLE_COMM_GPU").lower()
    settings, built = zip(*all_gather_json(group, [setting, LIBRARY.exists()]), strict=True)
    for rank, value in zip(group.ranks, settings, strict=True):
        if value not in ("", "nccl"):
            raise ValueError(f"on rank {rank}, PADDLE_COMM_GPU must be nccl or unset, not {value}")
    if "nccl" in settings:
        return Selection(reason="PADDLE_COMM_GPU asks for it")
    if not any(built):
        return Selection(reason="paddle-comm was built without its CUDA kernels")
    if host_count > 1 or len(group.ranks) > MAX_RANKS:
        return Selection(reason=f"the kernels need at most {MAX_RANKS} ranks that share a host")
    try:
        return Selection(kernels=_start_kernels(group, gpu, timeout))
    except _FallbackError as error:
        message = f"paddle-comm falls back to NCCL from its CUDA kernels: {error}."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return Selection(reason=str(error), is_fallback=True)


def _gpu_of(group: Group) -> Gpu | None:
    kind, _, index = paddle.device.get_device().partition(":")
    return Gpu(int(index)) if group.backend.lower() == "nccl" and kind == "gpu" else None


def _start_kernels(group: Group, gpu: Gpu, timeout: float) -> Kernels:
    with _fail_together(group):
        endpoint = Endpoint(load(LIBRARY), gpu.index, group.rank, group.ranks, GEOMETRY)
        own_address = endpoint.address()
    addresses = all_gather_json(group, own_address.hex())
    with _fail_together(group):
        for peer, address in enumerate(addresses):
            if peer != group.rank:
                endpoint.connect(peer, bytes.fromhex(address))
    kernels = Kernels(endpoint, gpu)
    # A trap would end all use of the GPU, and so prevent the fallback to NCCL.
    endpoint.set_deadline(SELF_CHECK_SECONDS, traps=False)
    with _fail_together(group):
        compare_with_nccl(kernels, NcclBackend(group))
    endpoint.set_deadline(timeout, traps=True)
    return kernels


@contextmanager
def _fail_together(group: Group) -> Iterator[None]:
    """Turn a `CommError` on any rank into a `_FallbackError` on every rank."""
    own_error = ""
    try:
        yield
    except CommError as error:
        own_error = str(error)[:_MAX_ERROR_LENGTH]
    for rank, cause in zip(group.ranks, all_gather_json(group, own_error), strict=True):
        if cause:
            raise _FallbackError(f"on rank {rank}, {cause}")
