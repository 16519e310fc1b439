"""A subscriber's connection to one publisher."""

import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import torch

from tensor_registry._checksum import crc
from tensor_registry._errors import RegistryError
from tensor_registry._network import connection, nixl, wire
from tensor_registry._network.direct import read_directly
from tensor_registry._sync import protocol
from tensor_registry._tensors.chunks import as_memoryview, split_buffer
from tensor_registry._tensors.memory import ALIGNMENT
from tensor_registry._tensors.staging import host_bytes

CORRUPTED = "was corrupted on the way"


class Request(NamedTuple):
    name: str
    piece: protocol.Piece
    nbytes: int


class Reply(NamedTuple):
    digest: str
    data: torch.Tensor | None
    """The piece's verified bytes, or fewer that encode its changes, or None if none were sent."""


class Link:
    """Several threads may use a link, since each exchange holds its lock."""

    def __init__(self, channel: wire.Channel, use_nixl: bool) -> None:
        self._channel, self._lock = channel, threading.Lock()
        self._agent = None
        if use_nixl:
            self._agent = nixl.agent("client", is_local=connection.is_local(channel))
        self._version: int | None = None
        self._metadata = b""
        self._unread: list[tuple[Request, Reply, int]] = []

    def beat(self) -> None:
        """Tell the publisher that this side is alive, unless an exchange is doing so."""
        if self._lock.acquire(blocking=False):
            with suppress(RegistryError):  # the next exchange reports it
                self._channel.send(protocol.Heartbeat())
            self._lock.release()

    def retire(self) -> None:
        """Stop the heartbeats for good, so that none is being sent as the socket closes."""
        self.abort()
        self._lock.acquire()

    def abort(self) -> None:
        """End an exchange that another thread is in."""
        with suppress(OSError):
            socket.socket.shutdown(self._channel.connection, socket.SHUT_RDWR)  # below any TLS

    def hold(self, version: int | None, known_table: str) -> protocol.Held:
        delay = f"has not published {'anything' if version is None else f'version {version}'}"
        with self._lock:
            self._channel.send(protocol.Hold(version, known_table))
            held: protocol.Held = connection.wait_for_reply(self._channel, protocol.Held, delay)
        if held.version is not None:
            table_digest = protocol.digest_of(held.table) if held.table else known_table
            if table_digest != held.table_digest or not table_digest:
                raise self._channel.protocol_error(f"its table {CORRUPTED}")
            if version not in (None, held.version):
                raise self._channel.protocol_error("it holds another version than was asked")
        self._version = held.version
        return held

    def finish(self) -> None:
        """Release the snapshot. Everything has arrived by now, so a failure does not matter."""
        with self._lock, suppress(RegistryError):
            self._channel.send(wire.Done())
            self._channel.expect(wire.Done)

    def fetch(self, requests: Sequence[Request]) -> list[Reply]:
        """Return the replies in order. With NIXL, they are complete only after `read_directly`."""
        replies = []
        for batch in crc.batches(requests, lambda request: request.nbytes, protocol.BATCH_BYTES):
            for start in range(0, len(batch), protocol.BATCH_PIECES):
                with self._lock:
                    replies += self._exchange(batch[start : start + protocol.BATCH_PIECES])
        return replies

    def _exchange(self, requests: Sequence[Request]) -> list[Reply]:
        channel = self._channel
        ask = protocol.Ask([request.piece for request in requests], self._agent is not None)
        channel.send(ask)
        answers: protocol.Answers = connection.wait_for_reply(channel, protocol.Answers, "waited")
        if (answers.version, answers.request_digest) != (self._version, protocol.digest_of(ask)):
            raise channel.protocol_error(f"a request or its answer {CORRUPTED}")
        columns = answers.digests, answers.sizes, answers.addresses
        if any(len(column) != len(requests) for column in columns) or not all(
            map(_is_possible, requests, *columns)
        ):
            raise channel.protocol_error("its answer does not fit the request")
        self._metadata = answers.agent
        *starts, total = accumulate((size + -size % ALIGNMENT for size in answers.sizes), initial=0)
        staging, replies = host_bytes(total), []
        for request, start, digest, size, address in zip(requests, starts, *columns, strict=True):
            reply = Reply(digest, staging[start : start + size] if size else None)
            replies.append(reply)
            if address is not None and self._agent:
                self._unread.append((request, reply, address))
            elif reply.data is not None:
                buffers = split_buffer(as_memoryview(reply.data))
                arrived = crc.to_hex(crc.transfer_with_crc(buffers, channel.read_into))
                if size == request.nbytes and arrived != digest:
                    raise wrong_digest(request.name)
        return replies

    def read_directly(self) -> None:
        """Fill the replies that are to be read from the publisher's memory."""
        unread = {str(index): item for index, item in enumerate(self._unread)}
        self._unread = []
        if not (unread and self._agent):
            return
        regions = {key: (address, None) for key, (_, _, address) in unread.items()}
        staged = {key: x.data for key, (_, x, _) in unread.items() if x.data is not None}
        with self._lock:
            offer = self._metadata, regions
            _, arrived = read_directly(self._agent, self._channel, offer, staged, lambda _: None)
        for key, (request, reply, _) in unread.items():
            if arrived[key] != reply.digest:
                raise wrong_digest(request.name)


def wrong_digest(name: str) -> RegistryError:
    return RegistryError("a tensor arrived with the wrong digest.", {name: CORRUPTED})


def _is_possible(request: Request, digest: str, size: int, address: int | None) -> bool:
    piece = request.piece
    if piece.wants == "digest" or digest == piece.held:
        return size == 0 and address is None
    is_changes = 0 < size < request.nbytes and piece.wants == "changes" and address is None
    return size == request.nbytes or is_changes
