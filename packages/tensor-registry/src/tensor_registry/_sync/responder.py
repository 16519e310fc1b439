"""Answers one subscriber's requests, on a thread of the publisher."""

from contextlib import ExitStack

import torch

from tensor_registry._errors import RegistryError
from tensor_registry._network import direct, nixl, splice, wire
from tensor_registry._network.listener import Client, Listener, reporting_errors
from tensor_registry._sync import delta, protocol
from tensor_registry._sync.snapshots import Snapshot, Snapshots
from tensor_registry._tensors.boxes import PIECE_BYTES
from tensor_registry._tensors.chunks import as_memoryview, read_chunks

_Payload = torch.Tensor | bytes
"""A piece's values, or the encoding of its changes, which is empty if nothing is to be sent."""


def respond(snapshots: Snapshots, listener: Listener, client: Client) -> None:
    with reporting_errors(client.channel), _Responder(snapshots, listener, client) as responder:
        responder.run()


class _Responder(ExitStack):
    """Closing it releases the snapshot that the client holds."""

    def __init__(self, snapshots: Snapshots, listener: Listener, client: Client) -> None:
        super().__init__()
        self._snapshots, self._listener = snapshots, listener
        self._channel, self._disconnect = client
        self._snapshot: Snapshot | None = None
        self._agent: nixl.Agent | None = None

    def run(self) -> None:
        channel = self._channel
        while True:
            if self._agent:
                direct.poll_until_request(self._agent, channel)
            match request := channel.receive(protocol.Request, protocol.REQUEST_LIMIT):
                case protocol.Hold():
                    channel.send(self._hold(request))
                case protocol.Ask():
                    # A turn for the whole read would let replicas deadlock across publishers.
                    with self._listener.turn(channel):
                        self._answer(request)
                case wire.Alive():
                    channel.send(wire.Alive())
                case wire.Done():
                    self._release()
                    channel.send(wire.Done())
                    return

    def _release(self) -> None:
        self.close()
        self._snapshot = self._agent = None

    def _hold(self, request: protocol.Hold) -> protocol.Held:
        self._release()
        self._snapshot = snapshot = self._snapshots.hold(
            request.version, self._disconnect, lambda: self._channel.send(wire.Wait())
        )
        if snapshot is None:
            return protocol.Held(None, self._snapshots.recent_versions())
        self.callback(self._snapshots.release, snapshot, self._disconnect)
        memory = snapshot.memory
        table = None if request.known_table == memory.table_digest else memory.table
        versions = self._snapshots.recent_versions()
        return protocol.Held(snapshot.version, versions, memory.table_digest, table)

    def _answer(self, request: protocol.Ask) -> None:
        if (snapshot := self._snapshot) is None:
            raise self._channel.protocol_error("it asked for pieces before it held a version")
        views = list(map(snapshot.view, request.pieces))
        if sum(view.nbytes for view in views) > protocol.BATCH_BYTES + PIECE_BYTES:
            raise RegistryError("the client asked for too much at once.")
        with self._snapshots.borrowing(snapshot) as others:
            payloads = [
                _payload(snapshot, others, piece, view)
                for piece, view in zip(request.pieces, views, strict=True)
            ]
        addresses: list[int | None] = [None] * len(payloads)
        metadata = b""
        if request.use_nixl:
            metadata = self._expose(snapshot)
            addresses = list(map(_address, payloads))
        answers = protocol.Answers(
            version=snapshot.version,
            request_digest=protocol.digest_of(request),
            digests=list(map(snapshot.digest, request.pieces)),
            sizes=[len(x) if isinstance(x, bytes) else x.nbytes for x in payloads],
            addresses=addresses,
            agent=metadata,
        )
        self._channel.send(answers)
        self._stream([x for x, address in zip(payloads, addresses, strict=True) if address is None])

    def _expose(self, snapshot: Snapshot) -> bytes:
        if self._agent is None:
            self._agent = direct.serving_agent(self._channel, is_local=self._listener.is_local)
            self.enter_context(self._agent.registering([snapshot.memory.data]))
        return self._agent.metadata()

    def _stream(self, payloads: list[_Payload]) -> None:
        connection = self._channel.connection
        with self._channel.streaming(), splice.sender(connection) as send_zero_copy:
            for payload in payloads:
                if isinstance(payload, bytes):
                    if payload:
                        connection.sendall(payload)
                elif payload.is_contiguous():
                    send_zero_copy(as_memoryview(payload))
                else:
                    for buffer in read_chunks(payload):
                        connection.sendall(buffer)


def _payload(
    snapshot: Snapshot, others: list[Snapshot], piece: protocol.Piece, view: torch.Tensor
) -> _Payload:
    if piece.wants == "digest" or piece.held == snapshot.digest(piece):
        return b""
    if piece.wants == "changes":
        for other in others:
            old = other.view(piece)
            if delta.may_be_sparse(old, view) and other.digest(piece) == piece.held:
                return delta.encode(old, view) or view
    return view


def _address(payload: _Payload) -> int | None:
    return None if isinstance(payload, bytes) or not payload.is_contiguous() else payload.data_ptr()
