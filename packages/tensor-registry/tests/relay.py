"""A go-between on loopback, which records one connection and may rewrite it."""

import socket
import threading
from contextlib import contextmanager, suppress


@contextmanager
def relay(address, rewrite=lambda offset, data: data):
    """Yields its address, and the bytes that the client sent and received."""
    sent, received = bytearray(), bytearray()

    def carry(origin, destination, record, rewrite):
        with suppress(OSError):
            while data := origin.recv(1 << 16):
                record += data
                destination.sendall(rewrite(len(record) - len(data), data))
        with suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)

    def run():
        with listener.accept()[0] as client, socket.create_connection(address.split(":")) as server:
            up = threading.Thread(target=carry, args=(client, server, sent, lambda _, data: data))
            up.start()
            carry(server, client, received, rewrite)
            up.join()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", sent, received
        thread.join()
