"""Lets pulls run together, and keeps them apart from updates."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class UpdateGate:
    """An update goes before the pulls that arrive later, and after those that were waiting."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._pulls: set[Callable[[], None]] = set()
        self._waiting: set[Callable[[], None]] = set()
        self._updates = 0

    @contextmanager
    def pulling(self, cancel: Callable[[], None], keep_alive: Callable[[], None]) -> Iterator[None]:
        """`cut` ends the pull early. `still_wanted` is called while it waits, and may raise."""
        with self._changed:
            (self._waiting if self._updates else self._pulls).add(cancel)
        try:
            while cancel not in self._pulls:
                keep_alive()
                with self._changed:
                    self._changed.wait_for(lambda: cancel in self._pulls, 0.1)
            yield
        finally:
            with self._changed:
                self._waiting.discard(cancel)
                self._pulls.discard(cancel)
                self._changed.notify_all()

    @contextmanager
    def updating(self, wait: float | None) -> Iterator[None]:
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
