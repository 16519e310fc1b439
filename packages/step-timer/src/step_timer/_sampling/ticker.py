"""A background thread that the program cannot notice.

It is not one of `threading`'s, takes none of the program's signals, and does not exist during a
fork, about which Python 3.12 would otherwise warn.
"""

import _thread
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

_STOP_SECONDS = 2.0
"""The longest wait for a thread that is stuck in a write."""
_EXIT_POLLS, _EXIT_POLL_SECONDS = 200, 5e-4


class Ticker:
    """Calls `tick` again and again, each time after the seconds that it last returned."""

    def __init__(self, tick: Callable[[], float | None], on_start: Callable[[], None]) -> None:
        self._tick, self._on_start = tick, on_start
        self._due = time.monotonic()
        self._locks: tuple[_thread.LockType, _thread.LockType] | None = None
        self._thread = self._native_thread = 0

    def start(self) -> None:
        _running.append(self)
        self._start_thread()

    def stop(self) -> None:
        if self in _running:
            _running.remove(self)
            self._end_thread()

    def _start_thread(self) -> None:
        if self._locks:
            return
        self._locks = wake, done = _thread.allocate_lock(), _thread.allocate_lock()
        wake.acquire()
        done.acquire()
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._thread = _thread.start_new_thread(self._run, (wake, done))
        except RuntimeError:  # the interpreter is exiting, or has no thread to spare
            self._locks = None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)

    def _end_thread(self) -> None:
        locks, self._locks = self._locks, None
        if not locks:
            return
        wake, done = locks
        wake.release()
        if self._thread == _thread.get_ident() or not done.acquire(timeout=_STOP_SECONDS):
            return
        for _ in range(_EXIT_POLLS):  # Python counts the threads that the kernel still has
            if not os.path.exists(f"/proc/self/task/{self._native_thread}"):  # noqa: PTH110
                return
            time.sleep(_EXIT_POLL_SECONDS)

    def _run(self, wake: _thread.LockType, done: _thread.LockType) -> None:
        self._native_thread = _thread.get_native_id()
        try:
            self._on_start()
            while not wake.acquire(timeout=max(self._due - time.monotonic(), 0)):
                if (delay := self._tick()) is None:
                    with suppress(ValueError):
                        _running.remove(self)
                    return
                self._due = time.monotonic() + delay
        finally:
            done.release()


_running: list[Ticker] = []
_forking = _thread.RLock()


def before_fork() -> None:
    _forking.acquire()
    for ticker in list(_running):
        ticker._end_thread()


def after_fork_in_parent() -> None:
    try:
        for ticker in list(_running):
            ticker._start_thread()
    finally:
        with suppress(RuntimeError):  # a signal's exception may have cut `before_fork` short
            _forking.release()


def after_fork_in_child() -> None:
    global _forking
    _running.clear()
    _forking = _thread.RLock()
