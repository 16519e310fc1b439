"""The protocol between `serve` and `pull`: length-prefixed JSON messages, and raw tensor bytes."""

import hmac
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ssl import SSLContext
from typing import Annotated, Any, TypeVar

import msgspec

from tensor_registry._errors import RegistryError
from tensor_registry._metadata.manifest import Count, Digest

PROTOCOL, VERSION = "tensor-registry", 1
SYNC_PROTOCOL = "tensor-registry weights"

GREETING_LIMIT = 4096
"""The largest message, in bytes, that is accepted before its sender has logged in."""

MESSAGE_LIMIT = 64 << 20

Nonce = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
Region = tuple[Count, Count | None]
"""An address, and the CUDA device that it is on, if any."""


class Message(msgspec.Struct, tag=True):
    pass


class Hello(Message):
    protocol: str
    version: int
    nonce: Nonce
    needs_token: bool


class Login(Message):
    nonce: Nonce
    proof: bytes


class Welcome(Message):
    proof: bytes


class Refusal(Message):
    """An error, which the server may send in place of any other message."""

    summary: str
    problems: dict[str, str] = {}


class Wait(Message):
    """The reply will follow. The source is being updated, unless it is busy with other clients."""

    is_busy: bool = False


class Offer(Message):
    """The source's manifest. Requests refer to its `unique_tensors` by index."""

    manifest: msgspec.Raw


class AskDigests(Message):
    tensors: list[Count]


class Digests(Message):
    digests: list[Digest]


class AskBytes(Message):
    """Requests tensors. Each is sent as raw bytes, followed by the 8 bytes of their CRC."""

    tensors: list[Count]


class AskRegions(Message):
    tensors: list[Count]


class Regions(Message):
    """What NIXL needs to read the tensors. A tensor that is not row-major has no region."""

    agent: bytes
    regions: list[Region | None]


class Rescan(Message):
    """Asks the server to scan again for later digests. It refuses if the structure has changed."""


class Alive(Message):
    """A ping, and the reply to a ping or to a `Rescan`."""


class Done(Message):
    pass


Request = AskDigests | AskBytes | AskRegions | Rescan | Alive | Done

M = TypeVar("M", bound=Message)


def proof(token: str | None, role: str, server_nonce: bytes, client_nonce: bytes) -> bytes:
    """Return an HMAC which shows that one side knows the token, without revealing the token."""
    if token is None:
        return b""
    return hmac.digest(token.encode(), role.encode() + server_nonce + client_nonce, "sha256")


def check_settings(token: str | None, ssl: SSLContext | None, timeout: float) -> None:
    if token is not None and not (isinstance(token, str) and token and token.isprintable()):
        raise RegistryError(
            "a token is one line of text, such as secrets.token_urlsafe() gives. If it came from "
            "a file, strip its line end."
        )
    if not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
        raise RegistryError(f"timeout is a positive number of seconds, not {timeout!r}.")
    if ssl is not None and not isinstance(ssl, SSLContext):
        raise RegistryError(f"ssl takes an ssl.SSLContext, not {ssl!r}.")


class Channel:
    """A connection on which every wait has a deadline, and every failure is a `RegistryError`."""

    def __init__(self, connection: socket.socket, peer: str, timeout: float) -> None:
        self.connection, self.peer, self.timeout = connection, peer, timeout
        self.is_streaming = False
        connection.settimeout(timeout)

    def send(self, message: Message) -> None:
        body = msgspec.json.encode(message)
        with self.failures():
            self.connection.sendall(len(body).to_bytes(4, "little") + body)

    def expect(self, kind: type[M], limit: int = MESSAGE_LIMIT) -> M:
        message: M = self.receive(kind, limit)
        return message

    def receive(self, kinds: Any, limit: int = MESSAGE_LIMIT) -> Any:
        deadline = time.monotonic() + self.timeout
        size = int.from_bytes(self.read(4, deadline), "little")
        if size > limit:
            raise self.protocol_error(f"a message of {size:,} bytes, over the limit of {limit:,}")
        try:
            message = msgspec.json.decode(self.read(size, deadline), type=kinds | Refusal)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise self.protocol_error(str(error)[:200]) from None
        if isinstance(message, Refusal):
            raise RegistryError(f"{self.peer} refused: {message.summary}", message.problems)
        return message

    def protocol_error(self, detail: str) -> RegistryError:
        return RegistryError(f"{self.peer} does not follow tensor-registry's protocol ({detail}).")

    def read(self, size: int, deadline: float | None = None) -> bytearray:
        data = bytearray(size)
        self.read_into(memoryview(data), deadline)
        return data

    def read_into(self, buffer: memoryview, deadline: float | None = None) -> None:
        deadline = deadline or time.monotonic() + self.timeout
        with self.failures():
            while buffer:
                if time.monotonic() > deadline:  # a trickle must not keep the connection alive
                    raise TimeoutError
                count = self.connection.recv_into(buffer)
                if not count:
                    raise ConnectionResetError(0, "it was closed")
                buffer = buffer[count:]

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Send raw bytes in the block. If it raises, the peer can read no further message."""
        self.is_streaming = True
        with self.failures():
            yield
        self.is_streaming = False

    @contextmanager
    def failures(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError as error:
            raise RegistryError(f"{self.peer} stalled for {self.timeout:g} s.") from error
        except OSError as error:
            cause = error.strerror or error
            raise RegistryError(f"lost the connection to {self.peer} ({cause}).") from error
