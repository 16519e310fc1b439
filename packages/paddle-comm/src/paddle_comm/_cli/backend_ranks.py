"""Starts ranks whose process groups are paddle-comm's, where that is possible."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import paddle_comm
from paddle_comm._trial import ranks
from paddle_comm._trial.launch import launch


def run_backend_ranks(world_size: int, function: Callable[..., Any], *args: Any) -> list[Any]:
    """Call `function(*args)` on each of `world_size` new ranks, and return their JSON results."""
    os.environ.setdefault("GLOG_minloglevel", "1")
    os.environ.setdefault("PYTHONWARNINGS", "ignore:No ccache found")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return launch(
        world_size, partial(_join, world_size, port), partial(function, *args), ["paddle"]
    )


def try_to_enable() -> None:
    with suppress(RuntimeError):  # `why_off` gives the reason.
        paddle_comm.enable()


def why_off() -> str | None:
    """Return why this rank's groups are not paddle-comm's, or None if they are."""
    from paddle_comm._backends import bridge

    if bridge.has_accelerator_support():
        return "this is a GPU build of Paddle, whose groups stay NCCL's"
    if reason := bridge.why_unavailable():
        return reason
    from paddle_comm._takeover import groups  # Only the bridge's Paddle is sure to import it.

    return None if groups.is_installed() else "Paddle created its groups before enable()"


def _join(world_size: int, port: int, rank: int) -> None:
    try_to_enable()
    ranks._join(world_size, port, rank)
