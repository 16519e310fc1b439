"""`serve`: offers a live model to other processes."""

import hmac
import ipaddress
import logging
import secrets
import selectors
import socket
import threading
import time
from contextlib import AbstractContextManager, ExitStack, suppress
from ssl import SSLContext, SSLSocket
from typing import Self

import msgspec

from tensor_registry._checksum import crc
from tensor_registry._errors import RegistryError
from tensor_registry._metadata.snapshot import INTEGERS, Snapshot
from tensor_registry._network import nixl, splice, wire
from tensor_registry._network.gate import UpdateGate
from tensor_registry._scan.exclusion import Exclusion, Patterns
from tensor_registry._tensors.chunks import is_cpu_row_major, read_chunks

_MAX_CLIENTS = 32
"""Further clients wait in the listener's queue."""

_LOGIN_SECONDS = 10.0
_INDEX_BYTES = 16  # the most that a request may spend on naming one tensor

logger = logging.getLogger("tensor_registry")


def serve(
    model: object,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    token: str | None = None,
    ssl: SSLContext | None = None,
    exclude: Patterns = (),
    timeout: float = 60.0,
) -> "Server":
    """Offer a live model to `pull`, from background threads, until the server is closed.

    Each pull gets the model's state at that time. Change the model only inside
    `Server.updating`.

    Args:
        model: A module, or any other object.
        host: The interface to listen on. Any host other than loopback needs a token.
        port: The port to listen on. The default is a free one.
        token: A shared secret. Both sides prove that they know it, and neither sends it.
        ssl: A server-side context, to encrypt the connection.
        exclude: Patterns for the paths to leave out, as for `scan`.
        timeout: The seconds for which a client may stall before it is dropped.

    Returns:
        The running server, which is also a context manager.

    Raises:
        RegistryError: An argument is invalid, the address cannot be bound, or `host` is not
            loopback and there is no token.

    Example:
        ```python
        import secrets

        import torch
        import tensor_registry

        model, replica = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        token = secrets.token_urlsafe()
        with tensor_registry.serve(model, token=token) as server:
            tensor_registry.pull(replica, server.address, token=token)
        print(torch.equal(replica.weight, model.weight))  # True
        ```
    """
    wire.check_settings(token, ssl, timeout)
    exclusion = Exclusion(exclude)
    return Server(model, _listen(host, port, token), token, ssl, exclusion, timeout)


def _listen(host: str, port: int, token: str | None) -> socket.socket:
    try:
        if not 0 <= port < 65536:
            raise ValueError("a port is from 0 to 65535")
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        ipv4 = [item for item in found if item[0] == socket.AF_INET]
        family, *_, address = (ipv4 or found)[0]
        if token is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise RegistryError(
                f"serving on {host!r} would offer the model to the whole network. Pass token=, "
                "such as secrets.token_urlsafe(), here and to pull."
            )
        return socket.create_server(address, family=family, backlog=1024)
    except (OSError, ValueError, TypeError) as error:
        raise RegistryError(f"cannot listen on host {host!r}, port {port!r}: {error}.") from error


class Server:
    """A running server, which `serve` creates. Leaving its `with` block closes it."""

    address: str
    """The `HOST:PORT` to pass to `pull`."""

    def __init__(
        self,
        model: object,
        listener: socket.socket,
        token: str | None,
        ssl: SSLContext | None,
        exclusion: Exclusion,
        timeout: float,
    ) -> None:
        self._model, self._exclusion, self._timeout = model, exclusion, timeout
        self._listener, self._token, self._ssl = listener, token, ssl
        host, port, *_ = listener.getsockname()
        self._is_local = ipaddress.ip_address(host).is_loopback
        if ipaddress.ip_address(host).is_unspecified:
            host = socket.gethostname()
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._gate, self._changed, self._is_closed = UpdateGate(), threading.Condition(), False
        self._clients: set[socket.socket] = set()
        self._acceptor = threading.Thread(target=self._accept, name="tensor-registry", daemon=True)
        self._acceptor.start()

    def __repr__(self) -> str:
        return f"<Server at {self.address}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def updating(self, wait: float | None = None) -> AbstractContextManager[None]:
        """Keep pulls out for the length of a `with` block, in which the model may change.

        Args:
            wait: The seconds to wait for running pulls before they are cancelled. By default
                they are allowed to finish.

        Returns:
            A context manager. Entering it waits until no pull is running.

        Example:
            ```python
            import torch
            import tensor_registry

            model, replica = [torch.zeros(2)], [torch.zeros(2)]
            with tensor_registry.serve(model) as server:
                with server.updating():
                    model[0] += 1
                tensor_registry.pull(replica, server.address)
            print(replica)  # [tensor([1., 1.])]
            ```
        """
        return self._gate.updating(wait)

    def close(self) -> None:
        """Stop listening and cancel running pulls. The server never reads the model afterwards."""
        with self._changed:
            self._is_closed = True
            for connection in self._listener, *self._clients:
                _shut_down(connection)
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._clients)
        self._acceptor.join()
        self._listener.close()

    def _accept(self) -> None:
        self._listener.settimeout(0.5)  # on some systems a shutdown does not wake `accept`
        while not self._is_closed:
            try:
                connection, peer = self._listener.accept()
            except OSError:
                with self._changed:
                    self._changed.wait_for(lambda: self._is_closed, 0.01)
                continue
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or len(self._clients) < _MAX_CLIENTS)
                if self._is_closed:
                    connection.close()
                    return
                self._clients.add(connection)
            threading.Thread(
                target=self._handle_client, args=(connection, peer[0]), daemon=True
            ).start()

    def _handle_client(self, raw: socket.socket, host: str) -> None:
        try:
            _tune(raw, is_local=ipaddress.ip_address(host).is_loopback)
            # TLS takes over its socket, so it gets a duplicate and `raw` can still shut down.
            with raw.dup() as plain, self._secure(plain) as connection:
                peer = f"the client at {host}"
                self._log_in(wire.Channel(connection, peer, min(self._timeout, _LOGIN_SECONDS)))
                self._offer(wire.Channel(connection, peer, self._timeout), raw)
        except (RegistryError, OSError) as error:
            logger.info("A pull from %s ended: %s", host, error)
        finally:
            with self._changed:
                self._clients.remove(raw)
                raw.close()
                self._changed.notify_all()

    def _secure(self, connection: socket.socket) -> socket.socket:
        connection.settimeout(min(self._timeout, _LOGIN_SECONDS))
        return self._ssl.wrap_socket(connection, server_side=True) if self._ssl else connection

    def _log_in(self, channel: wire.Channel) -> None:
        nonce = secrets.token_bytes(32)
        channel.send(wire.Hello(wire.PROTOCOL, wire.VERSION, nonce, self._token is not None))
        login = channel.expect(wire.Login, wire.GREETING_LIMIT)
        expected = wire.proof(self._token, "client", nonce, login.nonce)
        if not hmac.compare_digest(login.proof, expected):
            channel.send(wire.Refusal("the token is wrong."))
            raise RegistryError("its token is wrong.")
        channel.send(wire.Welcome(wire.proof(self._token, "server", nonce, login.nonce)))

    def _offer(self, channel: wire.Channel, raw: socket.socket) -> None:
        with self._gate.pulling(lambda: _shut_down(raw), lambda: channel.send(wire.Wait())):
            session = None
            try:
                snapshot = Snapshot(self._model, self._exclusion, INTEGERS)
                with _Session(channel, snapshot, self._is_local) as session:
                    session.run()
            except Exception as error:
                if not isinstance(error, RegistryError):
                    logger.exception("The model could not be served")
                    error = RegistryError(f"it could not read its model ({error!r}).")
                if not (session and session.is_streaming):
                    channel.send(wire.Refusal(error.summary, error.problems))
                raise error from None


def _tune(connection: socket.socket, *, is_local: bool) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if is_local and hasattr(socket, "TCP_CONGESTION"):
        with suppress(OSError):  # loopback has no congestion, and BBR's pacing costs it a third
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def _shut_down(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class _Session(ExitStack):
    """Answers one client's requests about one snapshot, until the client is done."""

    def __init__(self, channel: wire.Channel, snapshot: Snapshot, is_local: bool) -> None:
        super().__init__()
        self._channel, self._snapshot, self._is_local = channel, snapshot, is_local
        self._paths = list(snapshot.tensors)
        self._agent: nixl.Agent | None = None
        self.is_streaming = False

    def run(self) -> None:
        channel = self._channel
        channel.send(wire.Offer(msgspec.Raw(self._snapshot.manifest.to_json())))
        while True:
            if self._agent:
                self._poll_until_request(self._agent)
            match channel.receive(
                wire.Request, wire.GREETING_LIMIT + _INDEX_BYTES * len(self._paths)
            ):
                case wire.AskDigests(tensors):
                    paths = self._paths_at(tensors)
                    digests = self._snapshot.digests(paths)
                    channel.send(wire.Digests([digests[path] for path in paths]))
                case wire.AskBytes(tensors):
                    self._stream(self._paths_at(tensors))
                case wire.AskRegions(tensors):
                    channel.send(self._expose(self._paths_at(tensors)))
                case wire.Rescan():
                    self._rescan()
                    channel.send(wire.Alive())
                case wire.Alive():
                    channel.send(wire.Alive())
                case wire.Done():
                    return

    def _paths_at(self, positions: list[int]) -> list[str]:
        if any(position >= len(self._paths) for position in positions):
            raise self._channel.protocol_error("it asked for a tensor that does not exist")
        return [self._paths[position] for position in positions]

    def _stream(self, paths: list[str]) -> None:
        self.is_streaming = True
        connection = self._channel.connection
        with self._channel.failures(), splice.sender(connection) as send_zero_copy:
            for path in paths:
                tensor = self._snapshot.tensors[path]
                value = crc.transfer_with_crc(
                    read_chunks(tensor),
                    send_zero_copy if is_cpu_row_major(tensor) else connection.sendall,
                )
                connection.sendall(value.to_bytes(8, "little"))
        self.is_streaming = False

    def _rescan(self) -> None:
        later = self._snapshot.rescan()
        if changes := self._snapshot.changes(later):
            raise RegistryError("its model changed during the transfer.", changes)
        self._snapshot = later

    def _expose(self, paths: list[str]) -> wire.Regions:
        if isinstance(self._channel.connection, SSLSocket):
            raise RegistryError("NIXL would send the weights outside TLS. Use transport='tcp'.")
        tensors = [self._snapshot.tensors[path] for path in paths]
        self._agent = nixl.agent("server", is_local=self._is_local)
        self.enter_context(self._agent.registering(tensors))
        return wire.Regions(self._agent.metadata(), list(map(nixl.region, tensors)))

    def _poll_until_request(self, agent: nixl.Agent) -> None:
        """Drive NIXL's progress until the client sends its next request."""
        deadline = time.monotonic() + self._channel.timeout
        with selectors.DefaultSelector() as selector:
            selector.register(self._channel.connection, selectors.EVENT_READ)
            while not selector.select(0.001):
                agent.poll()
                if time.monotonic() > deadline:
                    raise RegistryError("the pull stalled.")
