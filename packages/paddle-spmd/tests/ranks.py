"""Runs functions on real gloo ranks, and reports a rank that raises, dies or hangs."""

import multiprocessing
import os
import socket
import time
from dataclasses import dataclass
from multiprocessing.connection import wait

import paddle
import paddle.distributed as dist

HANG_SECONDS = 120
"""The time after which a rank is taken to hang."""

GRACE_SECONDS = 0.2
"""How long the other ranks get to reply after one has failed.

Ranks that reply later are restarted. The call has failed either way.
"""

PRELOADED_MODULES = ["paddle", "pytest", "tests.hazard_cases"]
"""The fork server imports these once, so that each new rank starts with them loaded."""


class RankError(Exception):
    """A rank raised an exception or died."""


@dataclass(frozen=True)
class _Failure:
    message: str
    died: bool = False


class RankPool:
    """Ranks that many tests share. They start on first use, and again after they lose sync."""

    def __init__(self, world_size):
        self.world_size = world_size
        self._processes = []
        self._pipes = []

    def run(self, function, *arguments, timeout=HANG_SECONDS):
        """Calls `function(*arguments)` on every rank, and returns the results by rank.

        The function, the arguments and the results are pickled.

        Raises:
            RankError: A rank raised an exception or died.
            TimeoutError: A rank hung.
        """
        in_sync = False
        try:
            if not self._processes:
                self._start()
            for pipe in self._pipes:
                pipe.send((function, arguments))
            replies = self._collect_replies(timeout)
            failures = [reply for reply in replies if isinstance(reply, _Failure)]
            if not failures:
                in_sync = True
                return replies
            deaths = [failure for failure in failures if failure.died]
            # Ranks that all raised the same exception stopped at the same point.
            in_sync = not deaths and failures == [failures[0]] * self.world_size
            # A death comes first, since it can cause a connection error on the other ranks.
            raise RankError((deaths or failures)[0].message)
        finally:
            if not in_sync:
                self.stop()

    def stop(self):
        """Ends the ranks. The next call starts new ones."""
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED_MODULES)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        for rank in range(self.world_size):
            parent_end, child_end = context.Pipe()
            arguments = (child_end, rank, self.world_size, port)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            child_end.close()
            self._processes.append(process)
            self._pipes.append(parent_end)
            if rank == 0:
                _wait_for_store(port, process)
        # A failure to start is no `RankError`, or a test could take it for the crash it expects.
        replies = self._collect_replies(HANG_SECONDS)
        if replies != ["ready"] * self.world_size:
            raise RuntimeError(f"the ranks did not start: {replies}")

    def _collect_replies(self, timeout):
        """Returns the replies in order of rank. After a failure, some may be missing."""
        replies = {}
        has_failed = False
        while len(replies) < self.world_size:
            waiting = [pipe for pipe in self._pipes if pipe not in replies]
            ready = wait(waiting, GRACE_SECONDS if has_failed else timeout)
            if not ready:
                if has_failed:
                    break
                raise TimeoutError(f"a rank hung for {timeout} s")
            for pipe in ready:
                replies[pipe] = self._receive(pipe)
                if isinstance(replies[pipe], _Failure):
                    has_failed = True
        return [replies[pipe] for pipe in self._pipes if pipe in replies]

    def _receive(self, pipe):
        try:
            return pipe.recv()
        except (EOFError, ConnectionError):
            process = self._processes[self._pipes.index(pipe)]
            process.join()
            return _Failure(f"a rank died with exit code {process.exitcode}", died=True)


def _wait_for_store(port, process):
    """Waits until rank 0 listens. A rank that finds no store sleeps for seconds, then retries."""
    deadline = time.monotonic() + HANG_SECONDS
    while process.is_alive() and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.01)


def _serve(pipe, rank, world_size, port):
    # Paddle wants an endpoint for each rank, but opens only the first.
    endpoints = [f"127.0.0.1:{port + offset}" for offset in range(world_size)]
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        PADDLE_CURRENT_ENDPOINT=endpoints[rank],
        PADDLE_DISTRI_BACKEND="gloo",
        PADDLE_MASTER=endpoints[0],
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_TRAINERS_NUM=str(world_size),
    )
    paddle.disable_signal_handler()  # The handler takes a long time to print a stack trace.
    dist.init_parallel_env()
    pipe.send("ready")
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send(function(*arguments))
        except Exception as error:
            pipe.send(_Failure(f"{type(error).__name__}: {error}".strip()))
