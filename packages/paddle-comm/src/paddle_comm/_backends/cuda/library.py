"""Binds the C interface of csrc/cuda/library.h, which takes addresses and needs no framework."""

import ctypes
from collections.abc import Sequence
from ctypes import c_char_p, c_double, c_int, c_int64, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from paddle_comm._errors import CommError

MAX_RANKS = 8
DTYPES = ("float32", "float16", "bfloat16")
_ADDRESS_BYTES = 128
# Each function's arguments after the first, which is a pointer to the endpoint.
_ARGUMENTS: dict[str, list[Any]] = {
    "pc_create": [c_int, c_int, c_int, c_void_p, c_int, c_int, c_int],
    "pc_address": [c_void_p],
    "pc_connect": [c_int, c_char_p],
    "pc_connect_local": [c_void_p],
    "pc_set_deadline": [c_double, c_int],
    "pc_launch": [
        c_void_p,  # stream
        c_int,  # kind
        c_int,  # dtype
        c_int,  # shots
        c_void_p,  # tensor
        c_void_p,  # other
        c_void_p,  # weight
        c_int64,  # rows
        c_int64,  # columns
        c_double,  # epsilon
    ],
    "pc_check": [],
}


class Kind(IntEnum):
    """A kernel, numbered as in csrc/cuda/layout.h."""

    ALL_REDUCE = 0
    ALL_REDUCE_RMS_NORM = 1
    TRANSPOSE = 2


class Geometry(NamedTuple):
    """The launch configuration, which must be equal on all ranks."""

    lanes: int = 32  # the largest number of blocks in a launch
    threads: int = 512  # in each block
    lane_bytes: int = 128 << 10  # the most that one block receives in a round


class Work(NamedTuple):
    """The arguments of one launch, on contiguous memory. A transpose has `rows` for each rank."""

    kind: Kind
    dtype: str
    rows: int
    columns: int
    tensor: int
    other: int = 0  # the norm's residual, or the transpose's result
    weight: int = 0
    epsilon: float = 0.0
    shots: int = 1


def load(path: Path) -> ctypes.CDLL:
    """Load the library. This works without a CUDA driver."""
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise CommError(f"cannot load the kernels: {error}") from error
    for name, arguments in _ARGUMENTS.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [c_void_p, *arguments], c_char_p
    return library


class Endpoint:
    """One rank's connection to its peers' GPU memory. `global_ranks` appear in error messages."""

    def __init__(
        self,
        library: ctypes.CDLL,
        device: int,
        rank: int,
        global_ranks: Sequence[int],
        geometry: Geometry,
    ) -> None:
        self.size = len(global_ranks)
        self._library = library
        self._handle = c_void_p()
        handle_pointer = ctypes.byref(self._handle)
        ranks = (c_int * self.size)(*global_ranks)
        _check_status(library.pc_create(handle_pointer, device, rank, self.size, ranks, *geometry))

    def address(self) -> bytes:
        address = ctypes.create_string_buffer(_ADDRESS_BYTES)
        _check_status(self._library.pc_address(self._handle, address))
        return address.raw

    def connect(self, peer: int, address: bytes) -> None:
        _check_status(self._library.pc_connect(self._handle, peer, address))

    def connect_local(self, peer: "Endpoint") -> None:
        _check_status(self._library.pc_connect_local(self._handle, peer._handle))

    def set_deadline(self, seconds: float, *, traps: bool) -> None:
        _check_status(self._library.pc_set_deadline(self._handle, seconds, traps))

    def launch(self, stream: int, work: Work) -> None:
        kernel = work.kind, DTYPES.index(work.dtype), work.shots
        operands = work.tensor, work.other, work.weight, work.rows, work.columns, work.epsilon
        _check_status(self._library.pc_launch(self._handle, stream, *kernel, *operands))

    def check(self) -> None:
        """Raise any fault that a kernel has recorded, without waiting for those that still run."""
        _check_status(self._library.pc_check(self._handle))


def _check_status(cause: bytes | None) -> None:
    if cause is not None:
        raise CommError(cause.decode(errors="replace"))
