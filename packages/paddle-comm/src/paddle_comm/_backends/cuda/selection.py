"""Decides between the CUDA kernels and NCCL. Each step ends in a vote of all the ranks."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import paddle
from paddle.distributed.communication.group import Group

from paddle_comm import _native
from paddle_comm._backends.cuda.kernels import Gpu, Kernels
from paddle_comm._backends.cuda.library import MAX_RANKS, Endpoint, Geometry, load
from paddle_comm._backends.cuda.self_check import compare_with_nccl
from paddle_comm._backends.nccl import NcclBackend
from paddle_comm._backends.rendezvous import all_gather_json
from paddle_comm._errors import CommError

LIBRARY = Path(_native.__file__).with_name("libpaddle_comm_cuda.so")
GEOMETRY = Geometry()
CHECK_SECONDS = 10.0


class Selection(NamedTuple):
    kernels: Kernels | None = None
    reason: str = ""
    """Why there are none."""
    is_fallback: bool = False
    """Whether they were asked for, and should have worked."""


class _FallbackError(Exception):
    """Raised on all ranks alike."""


def select(group: Group, hosts: int, timeout: float) -> Selection:
    """A collective. If there is an obstacle, every rank warns once."""
    if (gpu := _gpu_of(group)) is None:
        return Selection(reason="the group does not use NCCL on a GPU")
    setting = os.environ.get("PADDLE_COMM_GPU", "").strip().lower()[:100]
    settings, built = zip(*all_gather_json(group, [setting, LIBRARY.exists()]), strict=True)
    for rank, given in zip(group.ranks, settings, strict=True):
        if given not in ("", "nccl"):
            raise ValueError(f"on rank {rank}, PADDLE_COMM_GPU must be nccl or unset, not {given}")
    if "nccl" in settings:
        return Selection(reason="PADDLE_COMM_GPU asks for it")
    if not any(built):
        return Selection(reason="paddle-comm was built without its CUDA kernels")
    if hosts > 1 or len(group.ranks) > MAX_RANKS:
        return Selection(reason=f"the kernels need at most {MAX_RANKS} ranks that share a host")
    try:
        return Selection(_start(group, gpu, timeout))
    except _FallbackError as error:
        message = f"paddle-comm falls back to NCCL from its CUDA kernels: {error}."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return Selection(reason=str(error), is_fallback=True)


def _gpu_of(group: Group) -> Gpu | None:
    kind, _, index = paddle.device.get_device().partition(":")
    return Gpu(int(index)) if group.backend.lower() == "nccl" and kind == "gpu" else None


def _start(group: Group, gpu: Gpu, timeout: float) -> Kernels:
    with _fail_together(group):
        endpoint = Endpoint(load(LIBRARY), gpu.index, group.rank, group.ranks, GEOMETRY)
        ours = endpoint.address()
    addresses = all_gather_json(group, ours.hex())
    with _fail_together(group):
        for peer, address in enumerate(addresses):
            if peer != group.rank:
                endpoint.connect(peer, bytes.fromhex(address))
    kernels = Kernels(endpoint, gpu)
    endpoint.set_deadline(CHECK_SECONDS, traps=False)  # a trap would leave no GPU to fall back to
    with _fail_together(group):
        compare_with_nccl(kernels, NcclBackend(group))
    endpoint.set_deadline(timeout, traps=True)
    return kernels


@contextmanager
def _fail_together(group: Group) -> Iterator[None]:
    """Turn any rank's CommError into an obstacle for all."""
    cause = ""
    try:
        yield
    except CommError as error:
        cause = str(error)[:300]
    for rank, objection in zip(group.ranks, all_gather_json(group, cause), strict=True):
        if objection:
            raise _FallbackError(f"on rank {rank}, {objection}")
