"""The safetensors container: an 8-byte length, a JSON header, then each tensor's bytes.

The reference library reads and writes only whole tensors, whereas this module streams them.
"""

import math
import os
import stat
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec
import torch

from tensor_registry._checksum import crc
from tensor_registry._errors import DamagedFileError, RegistryError
from tensor_registry._metadata.manifest import Count, Shape, TensorInfo
from tensor_registry._metadata.snapshot import row_major_strides
from tensor_registry._tensors.boxes import PIECE_BYTES, Box, select, shape_of, split
from tensor_registry._tensors.chunks import CHUNK_BYTES, as_memoryview, copy_bits
from tensor_registry._tensors.memory import Layout

HEADER_LIMIT = 100_000_000  # the same limit as in the reference library
METADATA = "__metadata__"
LFS_POINTER = b"version h"

_WRITTEN = {
    "BOOL": "bool",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
"""The dtype codes that every reader knows. A tensor of another dtype is stored as bytes."""

_READ = _WRITTEN | {
    "C64": "complex64",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
_CODES = {dtype: code for code, dtype in _WRITTEN.items()}


class Slot(msgspec.Struct, frozen=True, gc=False):
    """One tensor's entry in the header."""

    dtype: str
    shape: Shape
    data_offsets: tuple[Count, Count]

    @property
    def nbytes(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]

    def describe(self) -> TensorInfo:
        if self.dtype not in _READ:
            raise RegistryError(f"torch has no dtype for safetensors' {self.dtype[:20]!r}.")
        shape = self.shape
        if self.dtype == "F4" and shape:  # one torch element holds two 4-bit values
            shape = (*shape[:-1], shape[-1] // 2)
        return TensorInfo(_READ[self.dtype], shape, row_major_strides(shape))


def plan_slots(tensors: Mapping[str, TensorInfo]) -> dict[str, Slot]:
    """Return the slots in file order. The widest dtypes come first, so that all are aligned."""
    slots, start = {}, 0
    for name, info in sorted(tensors.items(), key=lambda item: -item[1].torch_dtype.itemsize):
        code, shape = _CODES.get(info.dtype, "U8"), info.shape
        if info.dtype not in _CODES:
            shape = (*shape, info.torch_dtype.itemsize)
        stop = start + info.nbytes
        slots[name] = Slot(code, shape, (start, stop))
        start = stop
    return slots


def header(slots: Mapping[str, Slot], metadata: Mapping[str, str]) -> bytes:
    text = msgspec.json.encode({METADATA: metadata, **slots})
    text += b" " * (-len(text) % 8)
    if len(text) > HEADER_LIMIT:
        raise RegistryError(
            f"the file's header would take {len(text):,} bytes, and safetensors allows "
            f"{HEADER_LIMIT:,}. Save the model in parts, or pass exclude=."
        )
    return len(text).to_bytes(8, "little") + text


class Reader:
    """An open file whose header agrees with its size. Several threads may read it at once."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self.path, self._file = path, file
        size, start = os.fstat(file.fileno()).st_size, file.read(9)
        length = int.from_bytes(start[:8], "little")
        if start[8:] != b"{" or length > HEADER_LIMIT:
            raise self.damaged(f"is not a safetensors file{_looks_like(start)}")
        self._data_start = 8 + length
        if self._data_start > size:
            raise self.damaged("is cut off in its header")
        file.seek(8)
        try:
            table = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
            metadata = table.pop(METADATA, b"null")
            self.metadata = msgspec.json.decode(metadata, type=dict[str, str] | None) or {}
            self.slots = {name: msgspec.json.decode(raw, type=Slot) for name, raw in table.items()}
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise self.damaged(f"has a corrupt header ({error})") from None
        self._check_slots(size - self._data_start)
        self.tensors = {name: slot.describe() for name, slot in self.slots.items()}

    def _check_slots(self, available: int) -> None:
        end = 0
        for name, slot in sorted(self.slots.items(), key=lambda item: item[1].data_offsets):
            is_possible = math.prod(size or 1 for size in slot.shape) < 2**62
            if slot.data_offsets[0] != end or not is_possible:
                raise self.damaged(f"has a corrupt header (at {name})")
            if slot.nbytes != slot.describe().nbytes:
                raise self.damaged(f"has a corrupt header (the size of {name} is not its shape's)")
            end = slot.data_offsets[1]
        if end > available:
            raise self.damaged(f"is truncated: its last {end - available:,} bytes are missing")
        if end < available:
            raise self.damaged(f"is corrupt: {available - end:,} bytes follow its last tensor")

    def damaged(self, fault: str, problems: Mapping[str, str] | None = None) -> DamagedFileError:
        return DamagedFileError(f"{self.path} {fault}. Save or download it again.", problems)

    def cursor(self, name: str, skip: int = 0) -> "Cursor":
        return Cursor(self, self._data_start + self.slots[name].data_offsets[0] + skip)

    def read_at(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            with as_registry_error("read", self.path):
                count = os.preadv(self._file.fileno(), [buffer], offset)
            if not count:
                raise self.damaged("was truncated while it was read")
            buffer, offset = buffer[count:], offset + count

    def read(self, key: str, box: Box, info: TensorInfo | None = None) -> torch.Tensor:
        """Return one box of a tensor, which `info` describes if the header cannot."""
        info = info or self.tensors[key]
        dtype, shape, strides = info.torch_dtype, shape_of(box), row_major_strides(info.shape)
        values = torch.empty(shape, dtype=dtype, device="cpu")
        span = Layout(dtype, shape, strides).extent
        if span > max(values.nbytes, PIECE_BYTES):  # read the other columns a little at a time
            for part in split(box, values.numel() // 2):
                copy_bits(select(values, box, part), self.read(key, part, info))
            return values
        first = sum(start * stride for (start, _), stride in zip(box, strides, strict=True))
        if span > values.nbytes:
            values = torch.empty(span // dtype.itemsize, dtype=dtype, device="cpu")
        self.cursor(key, first * dtype.itemsize).read_into(as_memoryview(values))
        return values if values.shape == shape else values.as_strided(shape, strides)

    def digests(self, keys: Collection[str]) -> dict[str, str]:
        """Return the digests of some tensors' bytes in the file."""
        spans = []
        for name in keys:
            slot = self.slots[name]
            for skip in range(0, slot.nbytes, crc.SPAN_BYTES):
                size = min(crc.SPAN_BYTES, slot.nbytes - skip)
                spans.append(crc.Span(name, size, partial(self._crc, name, skip, size)))
        return crc.span_digests(keys, spans)

    def _crc(self, name: str, skip: int, size: int) -> int:
        buffer = memoryview(bytearray(min(size, CHUNK_BYTES)))
        buffers = (buffer[: size - start] for start in range(0, size, CHUNK_BYTES))
        return crc.transfer_with_crc(buffers, self.cursor(name, skip).read_into)


class Cursor:
    """Reads a file sequentially from an offset of its own."""

    def __init__(self, reader: Reader, offset: int) -> None:
        self._reader, self._offset = reader, offset

    def read_into(self, buffer: memoryview) -> None:
        self._reader.read_at(self._offset, buffer)
        self._offset += len(buffer)


def open_file(path: Path) -> BinaryIO:
    with as_registry_error("read", path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise RegistryError(f"{path} is not a file.")
        return path.open("rb")


@contextmanager
def as_registry_error(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RegistryError(f"cannot {verb} {path}: {error.strerror or error}.") from error


def _looks_like(start: bytes) -> str:
    """Return a hint about a file that is commonly mistaken for safetensors, or ""."""
    return " (it looks like a Git LFS pointer)" if start.startswith(LFS_POINTER) else ""
