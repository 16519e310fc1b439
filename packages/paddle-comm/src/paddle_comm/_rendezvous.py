"""Brings the ranks of a group into one piece of shared memory, or agrees that they cannot."""

import os
import secrets
import warnings

import paddle
from paddle.distributed.communication.group import Group

from paddle_comm import _paddle_group
from paddle_comm._errors import CommError
from paddle_comm._native import SharedMemory


def connect(group: Group, timeout: float) -> SharedMemory | None:
    """A collective. Either every rank gets shared memory, or every rank warns and gets None."""
    memory, cause = None, ""

    def open_memory(token: int, pid: int = 0, fd: int = 0) -> None:
        nonlocal memory, cause
        isa = os.environ.get("PADDLE_COMM_ISA", "").strip().lower()
        try:
            memory = SharedMemory(group.rank, list(group.ranks), timeout, isa, token, pid, fd)
        except CommError as error:
            cause = f" ({error})"

    def gather(*numbers: int) -> list[list[int]]:
        rows = _paddle_group.all_gather(paddle.to_tensor(numbers, dtype="int64"), group)
        return [row.numpy().tolist() for row in rows]

    token = secrets.randbits(63)
    if group.rank == 0:
        open_memory(token)
    token, pid, fd = gather(token, os.getpid(), memory.fd if memory else -1)[0]
    if group.rank != 0:
        open_memory(token, pid, fd)

    opened = gather(int(memory is not None))
    if missing := [rank for rank, (ok,) in zip(group.ranks, opened, strict=True) if not ok]:
        warnings.warn(
            f"paddle-comm falls back to Paddle's slower process group: ranks {missing} cannot "
            f"share memory with rank {group.ranks[0]}{cause}.",
            RuntimeWarning,
            stacklevel=3,
        )
        return None
    return memory
