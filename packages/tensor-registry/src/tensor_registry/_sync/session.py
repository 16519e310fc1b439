"""One read of one version, from all of a trainer's ranks."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from ssl import SSLContext
from typing import Literal, NamedTuple, TypeVar

from tensor_registry._checksum.threads import thread_map
from tensor_registry._errors import RegistryError
from tensor_registry._network import connection, wire
from tensor_registry._sync import protocol
from tensor_registry._sync.catalog import Catalog, Route
from tensor_registry._sync.link import Link, Reply, Request

T = TypeVar("T")

_HEARTBEAT_SECONDS = 0.1
_MAX_THREADS = 8
_CUT_OFF = "The trainer has stopped, or has reached max_snapshots and cut off its slowest reader."
_DISAGREE = (
    "two publishers have different values for the same elements. They must be ranks of one "
    "trainer, at one step, whose shards are DTensors. Otherwise exclude these on all ranks but one."
)


class Settings(NamedTuple):
    addresses: Sequence[str]
    token: str | None
    ssl: SSLContext | None
    timeout: float
    use_nixl: bool


class Want(NamedTuple):
    name: str
    route: Route
    held: str | None = None
    wants: Literal["values", "changes"] = "values"


class Session(NamedTuple):
    """Every publisher keeps `version` for as long as the session is open."""

    version: int
    catalog: Catalog
    links: Sequence[Link]

    def fetch(self, wants: Sequence[Want]) -> list[Reply]:
        """Fetch pieces from all publishers at once, and check that their replicas agree."""
        requests: list[list[Request]] = [[] for _ in self.links]
        for name, (box, nbytes, (index, offset), copies), held, kind in wants:
            requests[index].append(Request(name, protocol.Piece(offset, box, held, kind), nbytes))
            for other, place in copies:
                piece = protocol.Piece(place, box, None, "digest")
                requests[other].append(Request(name, piece, nbytes))
        try:
            fetched = _on_each(self.links, lambda index, link: iter(link.fetch(requests[index])))
            for link in self.links:  # in turn, since they share one agent
                link.read_directly()
        except RegistryError as error:
            if isinstance(error.__cause__, ConnectionError):
                raise RegistryError(f"{error.summary} {_CUT_OFF}") from error.__cause__
            raise
        replies, problems = [], {}
        for name, route, *_ in wants:
            replies.append(reply := next(fetched[route.place[0]]))
            for other, _ in route.copies:
                if next(fetched[other]).digest != reply.digest:
                    problems[name] = f"differs between addresses {route.place[0]} and {other}"
        if problems:
            raise RegistryError(_DISAGREE, problems)
        return replies


class Publishers:
    """Opens sessions. It remembers the tables, so that they are sent only when they change."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tables: dict[int, tuple[str, protocol.Table]] = {}
        self._catalog: Catalog | None = None

    @contextmanager
    def reading(self, version: int | None) -> Iterator[Session]:
        """Hold a version on every publisher. By default it is the newest that all of them have."""
        addresses, token, ssl, timeout, use_nixl = self._settings
        links: list[Link] = []
        with ExitStack() as connections:
            with _beating(links):
                for address in addresses:
                    channel = connections.enter_context(connection.connected(address, ssl, timeout))
                    connection.log_in(channel, wire.SYNC_PROTOCOL, token)
                    links.append(link := Link(channel, use_nixl))
                    connections.callback(link.retire)
                number = self._hold_newest(links) if version is None else self._hold(links, version)
                if self._catalog is None:
                    self._catalog = Catalog([self._tables[i][1] for i in range(len(links))])
                yield Session(number, self._catalog, links)
            for link in links:
                link.finish()

    def _ask(self, index: int, link: Link, version: int | None) -> protocol.Held:
        held = link.hold(version, self._tables[index][0] if index in self._tables else "")
        if held.table:
            self._tables[index], self._catalog = (held.table_digest, held.table), None
        return held

    def _hold(self, links: Sequence[Link], version: int) -> int:
        answers = _on_each(links, lambda index, link: self._ask(index, link, version))
        if problems := self._lacking(answers, version):
            raise RegistryError(
                f"version {version} is no longer kept, or was never published. Ask for another.",
                problems,
            )
        return version

    def _hold_newest(self, links: Sequence[Link]) -> int:
        """Ranks publish at slightly different moments, so their newest versions may differ."""
        deadline = time.monotonic() + self._settings.timeout
        while True:
            newest = _on_each(links, lambda index, link: self._ask(index, link, None))
            common = set.intersection(*(set(held.versions) for held in newest))
            version = max(common or {held.version or 0 for held in newest})
            moved = _on_each(links, partial(self._move, newest, version))
            if not (problems := self._lacking(moved, version)):
                return version
            if time.monotonic() > deadline:
                raise RegistryError(
                    "the publishers have no version in common. Call publish with the same version "
                    "on every rank.",
                    problems,
                )

    def _move(
        self, held: Sequence[protocol.Held], version: int, index: int, link: Link
    ) -> protocol.Held:
        return held[index] if held[index].version == version else self._ask(index, link, version)

    def _lacking(self, answers: Sequence[protocol.Held], version: int) -> dict[str, str]:
        return {
            address: f"keeps versions {held.versions}"
            for address, held in zip(self._settings.addresses, answers, strict=True)
            if held.version != version
        }


def _on_each(links: Sequence[Link], work: Callable[[int, Link], T]) -> list[T]:
    if len(links) == 1:
        return [work(0, links[0])]
    threads = min(len(links), _MAX_THREADS)
    with thread_map(lambda item: work(*item), list(enumerate(links)), threads) as results:
        try:
            return list(results)
        except BaseException:
            for link in links:  # otherwise the error would wait for the other reads to end
                link.abort()
            raise


@contextmanager
def _beating(links: Sequence[Link]) -> Iterator[None]:
    """Keep idle links open, so that a slow link or a slow consumer does not end the read."""
    stop = threading.Event()

    def beat() -> None:
        while not stop.wait(_HEARTBEAT_SECONDS):
            for link in list(links):
                link.beat()

    threading.Thread(target=beat, name="tensor-registry", daemon=True).start()
    try:
        yield
    finally:
        stop.set()
