"""`pull`: fills a model from one that another process serves."""

import hmac
import ipaddress
import secrets
import socket
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from ssl import SSLContext
from typing import Literal, TypeVar
from urllib.parse import urlsplit

import torch

from tensor_registry._checksum import crc
from tensor_registry._errors import RegistryError
from tensor_registry._metadata.manifest import Manifest, unique_tensors
from tensor_registry._network import nixl, wire
from tensor_registry._network.direct import read_directly
from tensor_registry._network.progress import Progress, reporting
from tensor_registry._scan.exclusion import Exclusion, Patterns
from tensor_registry._tensors.chunks import fill_chunks
from tensor_registry._transfer.receiver import Receiver
from tensor_registry._transfer.target import Target, incomplete_on_error

T = TypeVar("T")

_DIGEST_BATCH_BYTES = 4 << 30
"""The bytes to digest per request. The server then answers long before any timeout."""


@dataclass(frozen=True)
class Transfer:
    """The statistics that `pull` returns. Tied tensors count once.

    Attributes:
        tensors: The number of tensors that were transferred.
        bytes: The size of those tensors.
        skipped: The number of tensors that already matched, and were not transferred.
        seconds: The duration of the whole call.
    """

    tensors: int
    bytes: int
    skipped: int
    seconds: float


def pull(
    model: object,
    address: str,
    *,
    token: str | None = None,
    ssl: SSLContext | None = None,
    exclude: Patterns = (),
    skip_matching: bool = False,
    progress: Progress = None,
    transport: Literal["tcp", "nixl"] = "tcp",
    timeout: float = 60.0,
) -> Transfer:
    """Make a model equal to the one served at `address`, in place, with the guarantees of `copy`.

    If the call returns, the model holds the state that the source had at a single moment.

    Args:
        model: A model with the same structure as the served one.
        address: The server's `address`, as `HOST:PORT`.
        token: The server's token, if it has one.
        ssl: A client-side context, if the server uses TLS.
        exclude: Patterns for the paths to leave unchanged, as for `scan`.
        skip_matching: Whether to compare digests first, and transfer only the tensors that differ.
        progress: Whether to draw a progress bar, or a function that takes the bytes done and the
            total. By default there is a bar if standard error is a terminal.
        transport: `"tcp"`, or `"nixl"` to read the source's memory directly. The latter needs
            NIXL on both sides.
        timeout: The seconds for which the server may stall, or delay the pull during an update.

    Returns:
        How much was transferred, and how long that took.

    Raises:
        RegistryError: An argument is invalid, the connection or the login failed, the model does
            not fit, or the source changed. The model is unchanged, unless the message says that
            it is incomplete. Another pull repairs an incomplete model.

    Example:
        ```python
        import torch
        import tensor_registry

        source, replica = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        with tensor_registry.serve(source) as server:  # usually in another process
            transfer = tensor_registry.pull(replica, server.address)
        print(transfer.tensors, transfer.bytes)  # 2 24
        ```
    """
    started = time.perf_counter()
    wire.check_settings(token, ssl, timeout)
    if transport not in ("tcp", "nixl"):
        raise RegistryError(f"transport is 'tcp' or 'nixl', not {transport!r}.")
    exclusion = Exclusion(exclude)
    with _connected(address, ssl, timeout) as channel:
        agent = nixl.agent("client", is_local=_is_local(channel)) if transport == "nixl" else None
        _log_in(channel, token)
        target = Target(model, exclusion)  # the server scans its own model meanwhile
        source = _Source(channel)
        receiver = Receiver(target, source.manifest, source.digests, skip_matching=skip_matching)
        destinations = receiver.destinations
        regions = source.regions(destinations) if agent else None
        total = sum(destination.nbytes for destination in destinations.values())
        with (
            reporting(progress, total) as advance,
            incomplete_on_error(
                "Pull again to repair it. A source that trains should use server.updating()."
            ),
        ):
            filled: Collection[str] = ()
            arrived: dict[str, str] = {}
            if agent and regions:
                filled, arrived = read_directly(agent, channel, regions, destinations, advance)
            arrived |= source.stream(
                {p: t for p, t in destinations.items() if p not in filled}, advance
            )
            # Equal digests from a second reading show that the source did not change.
            channel.send(wire.Rescan())
            channel.expect(wire.Alive)
            expected = source.digests(receiver.origins)
            channel.send(wire.Done())
            receiver.finish(expected, arrived)
    return Transfer(len(destinations), total, receiver.skipped, time.perf_counter() - started)


@contextmanager
def _connected(address: str, ssl: SSLContext | None, timeout: float) -> Iterator[wire.Channel]:
    host, port = _parse(address)
    try:
        connection = socket.create_connection((host, port), timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if ssl:
            connection = ssl.wrap_socket(connection, server_hostname=host)
    except (OSError, ValueError) as error:
        raise RegistryError(
            f"cannot connect to {address}: {error}. Check that the server is running"
            + (", with TLS and a certificate for that host." if ssl else ".")
        ) from error
    with connection:
        yield wire.Channel(connection, f"the source at {address.strip()}", timeout)


def _parse(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address.strip().removeprefix('tcp://')}")
        if parts.hostname and parts.port and not (parts.path or parts.username):
            return parts.hostname, parts.port
    except (ValueError, AttributeError, TypeError):
        pass
    raise RegistryError(f"an address is 'HOST:PORT', as in server.address, not {address!r}.")


def _is_local(channel: wire.Channel) -> bool:
    return ipaddress.ip_address(channel.connection.getsockname()[0]).is_loopback


def _log_in(channel: wire.Channel, token: str | None) -> None:
    try:
        hello = channel.expect(wire.Hello, wire.GREETING_LIMIT)
    except RegistryError as error:
        raise RegistryError(f"{error} If it was given ssl=, pull needs ssl= too.") from error
    if (hello.protocol, hello.version) != (wire.PROTOCOL, wire.VERSION):
        raise RegistryError(
            f"{channel.peer} speaks version {hello.version} of the protocol, and this release "
            f"speaks {wire.VERSION}. Install the same tensor-registry on both sides."
        )
    if hello.needs_token != (token is not None):
        fault = "needs a token" if hello.needs_token else "has no token, so it cannot prove itself"
        raise RegistryError(f"{channel.peer} {fault}. Pass the same token= to serve and pull.")
    nonce = secrets.token_bytes(32)
    channel.send(wire.Login(nonce, wire.proof(token, "client", hello.nonce, nonce)))
    welcome = channel.expect(wire.Welcome, wire.GREETING_LIMIT)
    if not hmac.compare_digest(welcome.proof, wire.proof(token, "server", hello.nonce, nonce)):
        raise RegistryError(f"{channel.peer} does not know the token. Check the address.")


class _Source:
    """The client's view of the served model. It turns paths into the protocol's indices."""

    def __init__(self, channel: wire.Channel) -> None:
        self._channel = channel
        deadline = time.monotonic() + channel.timeout
        while isinstance(offer := channel.receive(wire.Offer | wire.Wait), wire.Wait):
            if time.monotonic() > deadline:
                raise RegistryError(
                    f"{channel.peer} has been updating its model for {channel.timeout:g} s. Pull "
                    "again later, or pass a longer timeout=."
                )
        self.manifest = Manifest.from_json(bytes(offer.manifest))
        self._positions = {path: index for index, path in enumerate(unique_tensors(self.manifest))}

    def digests(self, paths: Collection[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        sizes = {path: self.manifest.tensors[path].nbytes for path in paths}
        for batch in crc.batches(list(sizes), sizes.__getitem__, _DIGEST_BATCH_BYTES):
            self._channel.send(wire.AskDigests(self._indices(batch)))
            found |= self._by_path(batch, self._channel.expect(wire.Digests).digests)
        return found

    def regions(self, paths: Collection[str]) -> tuple[bytes, dict[str, wire.Region | None]]:
        self._channel.send(wire.AskRegions(self._indices(paths)))
        reply = self._channel.expect(wire.Regions)
        return reply.agent, self._by_path(paths, reply.regions)

    def stream(
        self, destinations: Mapping[str, torch.Tensor], advance: Callable[[int], None]
    ) -> dict[str, str]:
        """Fill the destinations over TCP, and return the digests of the bytes that arrived."""

        def receive(buffer: memoryview) -> None:
            self._channel.read_into(buffer)
            advance(len(buffer))

        self._channel.send(wire.AskBytes(self._indices(destinations)))
        arrived = {}
        for path, destination in destinations.items():
            value = crc.transfer_with_crc(fill_chunks(destination), receive)
            if value != int.from_bytes(self._channel.read(8), "little"):
                cause = "changed in the source while it was sent, or was corrupted on the way"
                raise RegistryError("a tensor arrived with the wrong digest.", {path: cause})
            arrived[path] = crc.to_hex(value)
        return arrived

    def _indices(self, paths: Collection[str]) -> list[int]:
        return [self._positions[path] for path in paths]

    def _by_path(self, paths: Collection[str], answers: list[T]) -> dict[str, T]:
        if len(answers) != len(paths):
            raise self._channel.protocol_error(f"{len(answers)} answers about {len(paths)} tensors")
        return dict(zip(paths, answers, strict=True))
