"""Runs a function in several new processes. Packages that start ranks hold equal copies of this."""

import json
import multiprocessing
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

_EXIT_SECONDS = 2  # before a rank that has finished its work is killed


class RankError(RuntimeError):
    """A rank raised or died. The message is the cause, and a note holds its traceback."""


def launch(
    world_size: int, join: Callable[[int], None], work: Callable[[], Any], preload: list[str]
) -> list[Any]:
    """On each rank, call `join(rank)` and then `work()`. Return their JSON results, by rank."""
    # Ranks that fork from one warm parent start in a fraction of the time of spawned ones.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(preload)
    processes, pipes, results = [], {}, {}
    try:
        for rank in range(world_size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_main, args=(theirs, partial(join, rank), work))
            process.start()
            theirs.close()
            processes.append(process)
            pipes[ours] = rank
        while waiting := [pipe for pipe, rank in pipes.items() if rank not in results]:
            pipe: Any = wait(waiting)[0]
            results[pipes[pipe]] = _receive(pipe, pipes[pipe])
        # Ranks that exit by themselves flush their output, and that of any profiler.
        for pipe in pipes:
            with suppress(ConnectionError):
                pipe.send_bytes(b"exit")
        for process in processes:
            process.join(_EXIT_SECONDS)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [results[rank] for rank in range(world_size)]


def _receive(pipe: Connection, rank: int) -> Any:
    try:
        reply = json.loads(pipe.recv_bytes())
    except (EOFError, ConnectionError):
        raise RankError(f"rank {rank} died") from None
    if "result" in reply:
        return reply["result"]
    error = RankError(reply["cause"])
    error.add_note(reply["traceback"])
    raise error


def _main(pipe: Connection, join: Callable[[], None], work: Callable[[], Any]) -> None:
    try:
        join()
        reply = json.dumps({"result": work()})
    except BaseException as error:
        cause = f"{type(error).__name__}: {error}"
        reply = json.dumps({"cause": cause, "traceback": traceback.format_exc()})
    pipe.send_bytes(reply.encode())
    pipe.poll(None)  # the other ranks may still need this one's connections
