"""Sends memory to a socket without copying it, on Linux: the kernel is lent the pages instead.

The bytes are read when they leave, so a later write shows as a wrong digest at the receiver.
"""

import ctypes
import os
import select
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ssl import SSLSocket

_PIPE_BYTES = 1 << 20
_LEAST_BYTES = 64 << 10  # below this, a copy is quicker


@contextmanager
def sender(connection: socket.socket) -> Iterator[Callable[[memoryview], None]]:
    """Yield a `sendall` for a socket with a timeout. What it is given must not be reused soon."""
    if sys.platform != "linux" or isinstance(connection, SSLSocket):
        yield connection.sendall
        return
    import fcntl

    vmsplice = ctypes.CDLL(None).vmsplice
    vmsplice.restype = ctypes.c_ssize_t
    writable = select.poll()
    writable.register(connection, select.POLLOUT)

    def send(buffer: memoryview) -> None:
        while len(buffer) >= _LEAST_BYTES:
            span = (ctypes.c_size_t * 2)(
                ctypes.addressof(ctypes.c_char.from_buffer(buffer)), len(buffer)
            )
            if (lent := vmsplice(inlet, span, ctypes.c_size_t(1), 0)) <= 0:
                break  # a sandbox forbids it, or these pages cannot be lent
            buffer = buffer[lent:]
            while lent:
                try:
                    lent -= os.splice(outlet, connection.fileno(), lent)
                except BlockingIOError:
                    if not writable.poll(min((connection.gettimeout() or 0) * 1000, 2**31 - 1)):
                        raise TimeoutError from None
        if buffer:
            connection.sendall(buffer)

    outlet, inlet = os.pipe()
    try:
        with suppress(OSError):  # over the user's quota, the default size still works
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        yield send
    finally:
        os.close(outlet)
        os.close(inlet)
