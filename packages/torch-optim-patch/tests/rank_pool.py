"""Ranks that stay alive between tests, since starting ranks takes most of a test's time."""

import multiprocessing
import traceback
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory

from torch_optim_patch._trial import ranks
from torch_optim_patch._trial.launch import RankError

from .interpreter import speed_up_triton


class Gloo:
    """How to start ranks on the CPU."""

    @staticmethod
    @contextmanager
    def starting():
        ranks.set_rank_environment()
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(ranks.PRELOAD)
        yield context

    @staticmethod
    def join(world_size, store_path, rank):
        ranks.join_group(world_size, store_path, rank)
        speed_up_triton()


class RankPool:
    """Keeps one group of ranks for each world size, which starts at its first use."""

    def __init__(self, backend=Gloo):
        self._backend, self._groups = backend, {}

    def __call__(self, world_size, function, *args):
        """Call `function(*args)` on every rank, and return rank 0's result.

        Raises:
            RankError: Any rank raised. The others may be stuck, so the group is replaced.
        """
        if world_size not in self._groups:
            self._groups[world_size] = _Group(self._backend, world_size)
        try:
            return self._groups[world_size].run(partial(function, *args))
        except BaseException:
            self._groups.pop(world_size).close()
            raise

    def close(self):
        while self._groups:
            self._groups.popitem()[1].close()


class _Group:
    def __init__(self, backend, world_size):
        self._folder = TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(world_size):
            join = partial(backend.join, world_size, Path(self._folder.name, "store"), rank)
            with backend.starting() as context:
                pipe, child_pipe = context.Pipe()
                process = context.Process(target=_serve, args=(child_pipe, join))
                process.start()
            child_pipe.close()
            self._pipes.append(pipe)
            self._processes.append(process)

    def run(self, call):
        for pipe in self._pipes:
            pipe.send(call)
        results = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            pipe = wait(waiting)[0]
            rank = self._pipes.index(pipe)
            try:
                failure, results[pipe] = pipe.recv()
            except (EOFError, ConnectionError):
                raise RankError(f"rank {rank} died") from None
            if failure:
                raise RankError(f"rank {rank} failed:\n{failure}")
        return results[self._pipes[0]]

    def close(self):
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(1)  # an idle rank exits by itself, and so writes its coverage data
            process.kill()
            process.join()
        self._folder.cleanup()


def _serve(pipe, join):
    join()
    while True:
        try:
            call = pipe.recv()
        except (EOFError, ConnectionError):
            return
        try:
            reply = None, call()
        except BaseException:  # DCP's exception and pytest's failures are not Exceptions
            reply = traceback.format_exc(), None
        pipe.send(reply)
