"""A readers-writer lock that lets pulls run together, but never during an update."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_KEEP_ALIVE_SECONDS = 0.1


class UpdateGate:
    """An update runs after the pulls that were waiting, and before any that arrive later."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._pulls: set[Callable[[], None]] = set()
        self._waiting: set[Callable[[], None]] = set()
        self._updates = 0

    @contextmanager
    def pulling(self, cancel: Callable[[], None], keep_alive: Callable[[], None]) -> Iterator[None]:
        """Hold the gate for a pull, which `cancel` ends early.

        `keep_alive` is called repeatedly while the pull waits, and may raise to give up.
        """
        with self._changed:
            if self._updates:
                self._waiting.add(cancel)
            else:
                self._pulls.add(cancel)
        try:
            while cancel not in self._pulls:
                keep_alive()
                with self._changed:
                    self._changed.wait_for(lambda: cancel in self._pulls, _KEEP_ALIVE_SECONDS)
            yield
        finally:
            with self._changed:
                self._waiting.discard(cancel)
                self._pulls.discard(cancel)
                self._changed.notify_all()

    @contextmanager
    def updating(self, wait: float | None) -> Iterator[None]:
        """Hold the gate for an update. Pulls still running after `wait` seconds are cancelled."""
        with self._changed:
            self._updates += 1
        try:
            with self._changed:
                if not self._changed.wait_for(lambda: not self._pulls, wait):
                    for cancel in self._pulls:
                        cancel()
                    self._changed.wait_for(lambda: not self._pulls)
            yield
        finally:
            with self._changed:
                self._updates -= 1
                if not self._updates:
                    self._pulls |= self._waiting
                    self._waiting.clear()
                    self._changed.notify_all()
