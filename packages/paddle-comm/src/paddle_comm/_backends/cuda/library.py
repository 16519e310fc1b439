"""The C interface of csrc/cuda/library.h. It takes addresses, and needs no framework."""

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
_ARGUMENTS: dict[str, list[Any]] = {  # after the endpoint
    "pc_create": [*[c_int] * 3, c_void_p, *[c_int] * 3],
    "pc_address": [c_void_p],
    "pc_connect": [c_int, c_char_p],
    "pc_connect_local": [c_void_p],
    "pc_set_deadline": [c_double, c_int],
    "pc_launch": [c_void_p, *[c_int] * 3, *[c_void_p] * 3, c_int64, c_int64, c_double],
    "pc_check": [],
}


class Kind(IntEnum):
    ALL_REDUCE = 0
    ALL_REDUCE_RMS_NORM = 1
    TRANSPOSE = 2


class Geometry(NamedTuple):
    """A launch's most blocks, the threads of each, and the bytes that one receives in a round."""

    lanes: int = 32
    threads: int = 512
    lane_bytes: int = 128 << 10


class Work(NamedTuple):
    """A collective on contiguous memory. A transpose's input has `rows` for each rank."""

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
    """This needs no driver."""
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise CommError(f"cannot load the kernels: {error}") from error
    for name, arguments in _ARGUMENTS.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [c_void_p, *arguments], c_char_p
    return library


class Endpoint:
    """One rank's end. `names` are the ranks' numbers in the whole job, for messages."""

    def __init__(
        self, library: ctypes.CDLL, device: int, rank: int, names: Sequence[int], geometry: Geometry
    ) -> None:
        self._library, self._handle, self.size = library, c_void_p(), len(names)
        made, numbers = ctypes.byref(self._handle), (c_int * self.size)(*names)
        _raise(library.pc_create(made, device, rank, self.size, numbers, *geometry))

    def address(self) -> bytes:
        address = ctypes.create_string_buffer(_ADDRESS_BYTES)
        _raise(self._library.pc_address(self._handle, address))
        return address.raw

    def connect(self, peer: int, address: bytes) -> None:
        _raise(self._library.pc_connect(self._handle, peer, address))

    def connect_local(self, peer: "Endpoint") -> None:
        _raise(self._library.pc_connect_local(self._handle, peer._handle))

    def set_deadline(self, seconds: float, *, traps: bool) -> None:
        _raise(self._library.pc_set_deadline(self._handle, seconds, traps))

    def launch(self, stream: int, work: Work) -> None:
        kernel = work.kind, DTYPES.index(work.dtype), work.shots
        operands = work.tensor, work.other, work.weight, work.rows, work.columns, work.epsilon
        _raise(self._library.pc_launch(self._handle, stream, *kernel, *operands))

    def check(self) -> None:
        """Raise any fault that a kernel has recorded, without waiting for those that still run."""
        _raise(self._library.pc_check(self._handle))


def _raise(cause: bytes | None) -> None:
    if cause is not None:
        raise CommError(cause.decode(errors="replace"))
