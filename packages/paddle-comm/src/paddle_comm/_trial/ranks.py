"""Starts Paddle's gloo ranks on this machine."""

import io
import os
import socket
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from typing import Any

from paddle_comm._trial.launch import launch

_STORE_WAIT_SECONDS = 30


def run_ranks(
    world_size: int,
    function: Callable[..., Any],
    *args: Any,
    prepare: Callable[[], None] | None = None,
) -> list[Any]:
    """Call `function(*args)` on each of `world_size` new ranks, and return their JSON results.

    Each rank calls `prepare` before Paddle creates its groups.
    """
    # These silence Paddle's notices, and are read when the ranks' parent process imports Paddle.
    os.environ.setdefault("GLOG_minloglevel", "1")
    os.environ.setdefault("PYTHONWARNINGS", "ignore:No ccache found")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    join = partial(_join, world_size, port, prepare=prepare)
    return launch(world_size, join, partial(function, *args), ["paddle"])


def _join(world_size: int, port: int, rank: int, prepare: Callable[[], None] | None = None) -> None:
    import paddle

    if prepare:
        prepare()
    # Only the first endpoint is ever used, by the store.
    endpoints = [f"127.0.0.1:{port + peer}" for peer in range(world_size)]
    os.environ.update(
        PADDLE_DISTRI_BACKEND="gloo",
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_TRAINERS_NUM=str(world_size),
        PADDLE_CURRENT_ENDPOINT=endpoints[rank],
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME="lo",
    )
    paddle.set_device("cpu")
    if rank != 0:
        _wait_for_store(port)
    if world_size > 1:
        with redirect_stderr(io.StringIO()):  # Paddle prints a banner.
            paddle.distributed.init_parallel_env()


def _wait_for_store(port: int) -> None:
    """Wait until rank 0 listens, since Paddle sleeps for seconds after a refused connection."""
    deadline = time.monotonic() + _STORE_WAIT_SECONDS
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.01)
