"""A publisher's snapshots, and the rules for how long each one is kept."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from tensor_registry._checksum import crc
from tensor_registry._errors import RegistryError
from tensor_registry._metadata.manifest import parse_dtype
from tensor_registry._sync import protocol
from tensor_registry._tensors import boxes, forks
from tensor_registry._tensors.boxes import Box
from tensor_registry._tensors.staging import host_bytes

_KEPT_UNREAD = 2  # the newest, and the one that changes are relative to
_KEEP_ALIVE_SECONDS = 0.1
_MAX_DIGESTS = 1 << 18

Reader = Callable[[], None]
"""The function that disconnects a client, which also identifies it."""


class Memory:
    """Host memory in the layout of a table. One snapshot after another may use it."""

    def __init__(self, table: protocol.Table, size: int, *, pin: bool) -> None:
        self.table, self.table_digest = table, protocol.digest_of(table)
        self.blocks: dict[int, tuple[Box, torch.Tensor]] = {}
        if pin:
            forks.keep_in_children(self)
        with torch.inference_mode(False):  # a later `publish` may be outside that mode
            self.data = host_bytes(size, pin=pin)
            for entry in table.weights.values():
                dtype = parse_dtype(entry.dtype)
                for box, offset in entry.blocks:
                    data = self.data[offset : offset + boxes.numel(box) * dtype.itemsize]
                    self.blocks[offset] = box, data.view(dtype).view(boxes.shape_of(box))


class Snapshot:
    """One version of a rank's weights. Its values never change while anyone can read them."""

    def __init__(self, version: int, memory: Memory) -> None:
        self.version, self.memory = version, memory
        self.readers: set[Reader] = set()
        self.borrowers = 0
        self._digests: dict[tuple[int, Box], str] = {}

    def view(self, piece: protocol.Piece) -> torch.Tensor:
        block = self.memory.blocks.get(piece.offset)
        if block is None or not boxes.contains(block[0], piece.box):
            raise RegistryError("the client asked for a piece that does not exist.")
        return boxes.select(block[1], block[0], piece.box)

    def digest(self, piece: protocol.Piece) -> str:
        """Digest a piece on first use, so that the trainer does not wait for it."""
        key = piece.offset, piece.box
        if (digest := self._digests.get(key)) is None:
            digest = crc.to_hex(crc.host_crc(self.view(piece)))
            if len(self._digests) < _MAX_DIGESTS:
                self._digests[key] = digest
        return digest


class Snapshots:
    """The two newest snapshots and those being read, up to `limit`. The trainer never waits."""

    def __init__(self, limit: int) -> None:
        self._limit, self._changed = limit, threading.Condition()
        self._kept: list[Snapshot] = []
        self._recent: deque[int] = deque(maxlen=_KEPT_UNREAD)

    @property
    def newest(self) -> int | None:
        return self._recent[-1] if self._recent else None

    def versions(self) -> list[int]:
        with self._changed:
            return [snapshot.version for snapshot in self._kept]

    def recent_versions(self) -> list[int]:
        """Leave out those kept only for a slow reader, to which no replica should fall back."""
        with self._changed:
            return [version for version in self.versions() if version in self._recent]

    def make_room(self) -> Memory | None:
        """Drop what the next snapshot displaces, and return memory that nobody reads, if any."""
        with self._changed:
            dropped = [snapshot for snapshot in self._kept[:-1] if not snapshot.readers]
            kept = [snapshot for snapshot in self._kept if snapshot not in dropped]
            if len(kept) >= self._limit:  # a reader is cut off only if all are being read
                dropped.append(kept.pop(0 if kept[-1].readers else -1))
            self._kept = kept
            for snapshot in dropped:
                for disconnect in snapshot.readers:
                    disconnect()
            free = (old.memory for old in dropped if not (old.readers or old.borrowers))
            return next(free, None)

    def add(self, snapshot: Snapshot) -> None:
        with self._changed:
            self._kept.append(snapshot)
            self._recent.append(snapshot.version)
            self._trim()
            self._changed.notify_all()

    def clear(self) -> None:
        with self._changed:
            self._kept = []

    def hold(
        self, version: int | None, reader: Reader, keep_alive: Callable[[], None]
    ) -> Snapshot | None:
        """Wait for a version or the newest, and keep it for `reader`. None means it is gone."""
        while True:
            with self._changed:
                for snapshot in self._kept:
                    if snapshot.version == (self.newest if version is None else version):
                        snapshot.readers.add(reader)
                        return snapshot
                if version is not None and self.newest is not None and version <= self.newest:
                    return None
                self._changed.wait(_KEEP_ALIVE_SECONDS)
            keep_alive()

    def release(self, snapshot: Snapshot, reader: Reader) -> None:
        with self._changed:
            snapshot.readers.discard(reader)
            self._trim()

    @contextmanager
    def borrowing(self, like: Snapshot) -> Iterator[list[Snapshot]]:
        """Yield the other snapshots of the same layout, the newest first, to compare against."""
        with self._changed:
            others = [
                other
                for other in reversed(self._kept)
                if other is not like and other.memory.table_digest == like.memory.table_digest
            ]
            for other in others:
                other.borrowers += 1
        try:
            yield others
        finally:
            with self._changed:
                for other in others:
                    other.borrowers -= 1

    def _trim(self) -> None:
        self._kept = [kept for kept in self._kept if kept.readers or kept.version in self._recent]
