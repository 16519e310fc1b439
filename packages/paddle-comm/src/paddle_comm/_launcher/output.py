"""Merges the ranks' output into one of the launcher's streams, without mixing their lines."""

import os
import re
import select
import selectors
import threading
import time
from dataclasses import dataclass, field

_HOLD_SECONDS = 0.25  # before an unfinished line, such as a progress bar or a prompt, is shown
_MAX_HELD_BYTES = 1 << 20
_LINE_START = re.compile(rb"(?<=[\r\n])(?=[^\r\n])")


@dataclass
class _Source:
    rank: int
    unfinished: bytearray = field(default_factory=bytearray)
    held_since: float = 0.0


class Merger(threading.Thread):
    """Copies bytes from a pipe for each rank. It is a thread, since its reader may stall.

    Attributes:
        error: Why the stream cannot be written to. The ranks' output is then discarded.
    """

    def __init__(self, stream: int, *, is_labelled: bool) -> None:
        super().__init__(daemon=True)
        self.error: OSError | None = None
        self._stream, self._is_labelled = stream, is_labelled
        self._pipes = selectors.DefaultSelector()
        self._is_finishing = self._must_end_line = False
        self._line_owner: int | None = None  # the rank whose unfinished line was shown last
        self._is_redrawn = False  # whether that line is a progress bar
        self._last_byte = b"\n"

    def open_pipe(self, rank: int) -> int:
        """Return the descriptor that a rank writes to. Call this before `start`."""
        ours, theirs = os.pipe()
        self._pipes.register(ours, selectors.EVENT_READ, _Source(rank))
        return theirs

    def finish(self, *, end_line: bool) -> None:
        """Have the thread end once it has copied what the pipes hold."""
        self._must_end_line = end_line
        self._is_finishing = True

    def run(self) -> None:
        sources = [key.data for key in self._pipes.get_map().values()]
        while True:
            was_finishing = self._is_finishing
            ready = self._pipes.select(0 if was_finishing else _HOLD_SECONDS / 5)
            if was_finishing and not ready:
                break
            for key, _ in ready:
                self._read(key.fd, key.data)
            now = time.monotonic()
            if due := [s for s in sources if s.unfinished and now - s.held_since > _HOLD_SECONDS]:
                # Behind a slow reader, the rest of a line may be waiting in its pipe.
                busy = {key.data.rank for key, _ in self._pipes.select(0)}
                for source in due:
                    if source.rank not in busy:
                        self._show(source, len(source.unfinished))
        for source in sources:
            self._show(source, len(source.unfinished))
        if self._must_end_line and self._line_owner is not None:
            self._write(b"\n")

    def _read(self, pipe: int, source: _Source) -> None:
        data = os.read(pipe, 1 << 16)
        if not source.unfinished or b"\n" in data:
            source.held_since = time.monotonic()
        source.unfinished += data
        if not data:
            self._pipes.unregister(pipe)
        if b"\n" in data:
            self._show(source, source.unfinished.rindex(b"\n") + 1)
        elif not data or len(source.unfinished) > _MAX_HELD_BYTES:
            self._show(source, len(source.unfinished))

    def _show(self, source: _Source, count: int) -> None:
        data = bytes(source.unfinished[:count])
        del source.unfinished[:count]
        if not data:
            return
        # Progress bars of several ranks share a line. Any other text gets a new one.
        is_other_line = self._line_owner not in (None, source.rank)
        if is_other_line and not (self._is_redrawn and data.startswith(b"\r")):
            self._write(b"\n")
        _, newline, last_line = data.rpartition(b"\n")
        continues_line = self._line_owner == source.rank and not newline
        self._is_redrawn = b"\r" in last_line or (continues_line and self._is_redrawn)
        self._line_owner = source.rank if last_line else None
        if self._is_labelled:
            data = _LINE_START.sub(b"[rank %d] " % source.rank, self._last_byte + data)[1:]
        self._write(data)

    def _write(self, data: bytes) -> None:
        self._last_byte = data[-1:]
        rest = memoryview(data)
        while rest and not self.error:
            try:
                rest = rest[os.write(self._stream, rest) :]
            except BlockingIOError:
                select.select([], [self._stream], [])
            except OSError as error:
                self.error = error
