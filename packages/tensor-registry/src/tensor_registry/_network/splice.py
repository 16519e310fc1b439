"""Zero-copy sends on Linux, which pass the kernel references to pages and not their contents.

The kernel reads the bytes only as they leave, so a later write shows as a wrong digest at the
receiver.
"""

import ctypes
import os
import select
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ssl import SSLSocket

_MAX_POLL_MILLISECONDS = 2**31 - 1
_PIPE_BYTES = 1 << 20
_MIN_SPLICE_BYTES = 64 << 10  # below this, a copy is quicker


@contextmanager
def sender(connection: socket.socket) -> Iterator[Callable[[memoryview], None]]:
    """Yield a `sendall` for a socket with a timeout. The buffers sent must not be reused soon."""
    if sys.platform != "linux" or isinstance(connection, SSLSocket):
        yield connection.sendall
        return
    import fcntl

    vmsplice = ctypes.CDLL(None).vmsplice
    vmsplice.restype = ctypes.c_ssize_t
    writable = select.poll()
    writable.register(connection, select.POLLOUT)

    def send(buffer: memoryview) -> None:
        while len(buffer) >= _MIN_SPLICE_BYTES:
            span = (ctypes.c_size_t * 2)(
                ctypes.addressof(ctypes.c_char.from_buffer(buffer)), len(buffer)
            )
            if (queued := vmsplice(write_end, span, ctypes.c_size_t(1), 0)) <= 0:
                break  # a sandbox forbids vmsplice, or these pages do not support it
            buffer = buffer[queued:]
            while queued:
                try:
                    queued -= os.splice(read_end, connection.fileno(), queued)
                except BlockingIOError:
                    milliseconds = (connection.gettimeout() or 0) * 1000
                    if not writable.poll(min(milliseconds, _MAX_POLL_MILLISECONDS)):
                        raise TimeoutError from None
        if buffer:
            connection.sendall(buffer)

    read_end, write_end = os.pipe()
    try:
        with suppress(OSError):  # over the user's quota, the default size still works
            fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        yield send
    finally:
        os.close(read_end)
        os.close(write_end)
