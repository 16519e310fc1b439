"""Connects to a `Listener`, and logs in."""

import hmac
import ipaddress
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ssl import SSLContext
from typing import Any
from urllib.parse import urlsplit

from tensor_registry._errors import RegistryError
from tensor_registry._network import wire

_REMEDIES = {
    wire.PROTOCOL: "comes from serve. Read it with pull",
    wire.SYNC_PROTOCOL: "is a Publisher. Read it with a Subscriber",
}


def check_transport(transport: str) -> None:
    if transport not in ("tcp", "nixl"):
        raise RegistryError(f"transport is 'tcp' or 'nixl', not {transport!r}.")


@contextmanager
def connected(address: str, ssl: SSLContext | None, timeout: float) -> Iterator[wire.Channel]:
    host, port = parse_address(address)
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


def parse_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address.strip().removeprefix('tcp://')}")
        if parts.hostname and parts.port and not (parts.path or parts.username):
            return parts.hostname, parts.port
    except (ValueError, AttributeError, TypeError):
        pass
    raise RegistryError(f"an address is 'HOST:PORT', as in server.address, not {address!r}.")


def is_local(channel: wire.Channel) -> bool:
    return ipaddress.ip_address(channel.connection.getsockname()[0]).is_loopback


def log_in(channel: wire.Channel, protocol: str, token: str | None) -> None:
    try:
        hello = channel.expect(wire.Hello, wire.GREETING_LIMIT)
    except RegistryError as error:
        raise RegistryError(
            f"{error} If it was given ssl=, this side needs ssl= too. Otherwise it may be busy "
            "with hundreds of other clients."
        ) from error
    if hello.protocol != protocol and hello.protocol in _REMEDIES:
        raise RegistryError(f"{channel.peer} {_REMEDIES[hello.protocol]}.")
    if (hello.protocol, hello.version) != (protocol, wire.VERSION):
        raise RegistryError(
            f"{channel.peer} speaks version {hello.version} of the protocol, and this release "
            f"speaks {wire.VERSION}. Install the same tensor-registry on both sides."
        )
    if hello.needs_token != (token is not None):
        fault = "needs a token" if hello.needs_token else "has no token, so it cannot prove itself"
        raise RegistryError(f"{channel.peer} {fault}. Pass the same token= on both sides.")
    nonce = secrets.token_bytes(32)
    channel.send(wire.Login(nonce, wire.proof(token, "client", hello.nonce, nonce)))
    welcome = channel.expect(wire.Welcome, wire.GREETING_LIMIT)
    if not hmac.compare_digest(welcome.proof, wire.proof(token, "server", hello.nonce, nonce)):
        raise RegistryError(f"{channel.peer} does not know the token. Check the address.")


def wait_for_reply(channel: wire.Channel, kinds: Any, delay: str) -> Any:
    """Receive a message that the server may put off. `delay` says why, if it is not busy."""
    deadline = time.monotonic() + channel.timeout
    while isinstance(reply := channel.receive(kinds | wire.Wait), wire.Wait):
        if time.monotonic() > deadline:
            cause = "has been busy with other clients" if reply.is_busy else delay
            raise RegistryError(
                f"{channel.peer} {cause} for {channel.timeout:g} s. Try again later, or pass a "
                "longer timeout=."
            )
    return reply
