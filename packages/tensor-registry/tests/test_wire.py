"""Each side of the protocol, against a peer that replays a real exchange with something spoiled."""

import json
import logging
import re
import socket
import threading
from contextlib import suppress
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensor_registry import RegistryError, diff, pull, scan, serve

from .mutations import spoiled_bytes, spoiled_json
from .relay import relay
from .stored import stored_model

BEFORE, AFTER = scan(stored_model(-2)).manifest(), scan(stored_model()).manifest()

fuzz = settings(max_examples=250)


@pytest.fixture(scope="module")
def exchange():
    with serve(stored_model(), timeout=60) as server:
        with relay(server.address) as (address, sent, received):
            pull(stored_model(-2), address)
        yield server, bytes(sent), bytes(received)


@cache
def message_starts(stream):
    return [match.start() for match in re.finditer(rb'\{"type"', stream)]


@st.composite
def spoiled(draw, stream):
    """At any byte, or inside one of the messages."""
    if draw(st.booleans()):
        return draw(spoiled_bytes(stream))
    start = draw(st.sampled_from(message_starts(stream)))
    stop = start + int.from_bytes(stream[start - 4 : start], "little")
    body = json.dumps(draw(spoiled_json(json.loads(stream[start:stop])))).encode()
    return stream[: start - 4] + len(body).to_bytes(4, "little") + body + stream[stop:]


def replay(connection, stream):
    with connection, suppress(OSError):
        connection.sendall(stream)
        connection.shutdown(socket.SHUT_WR)
        connection.makefile("rb").read()


@pytest.mark.slow
@fuzz
@given(data=st.data())
def test_a_pull_is_exact_or_tells_the_truth(exchange, data):
    stream, target = data.draw(spoiled(exchange[2])), stored_model(-2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=lambda: replay(listener.accept()[0], stream), daemon=True).start()
        try:
            pull(target, f"127.0.0.1:{listener.getsockname()[1]}", timeout=60)
        except RegistryError as error:
            if "incomplete" not in str(error):
                assert not diff(target, BEFORE)
        else:
            assert not diff(target, AFTER)


@pytest.mark.slow
@fuzz
@given(data=st.data())
def test_a_server_outlives_any_client(exchange, data):
    server, requests, _ = exchange
    faults, handler = [], logging.Handler(logging.WARNING)
    handler.emit = faults.append
    logging.getLogger("tensor_registry").addHandler(handler)
    replay(socket.create_connection(server.address.split(":"), 30), data.draw(spoiled(requests)))
    logging.getLogger("tensor_registry").removeHandler(handler)
    assert not faults
    with server.updating():  # no client is left holding it
        pass


def test_a_bit_flipped_on_the_way_stops_the_stream_there():
    def flip(offset, data):
        index = 200_000 - offset
        if not 0 <= index < len(data):
            return data
        return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]

    source, target = ([torch.full([100_000], value) for _ in "ab"] for value in (1.0, 0.0))
    with (
        serve(source) as server,
        relay(server.address, flip) as (address, *_),
        pytest.raises(RegistryError, match=r"incomplete(?s:.*)\[0\]: .*corrupted"),
    ):
        pull(target, address)
    assert not target[1].any()
