"""Real ranks that fork from one warm parent, and can run one test case after another.

Importing this module does not import Paddle, which the tests of the CUDA kernels do without.
"""

import gc
import json
import multiprocessing
import os
import signal
import socket
import traceback
import warnings
from multiprocessing import forkserver
from multiprocessing.connection import wait
from unittest import mock

import pytest

import paddle_comm
from paddle_comm._trial.ranks import _join

# Every rank would otherwise import these for itself.
PRELOAD = ["paddle", "paddle_comm.communication", "paddle_comm.nn", "pytest", "numpy.testing"]

patch = pytest.MonkeyPatch()
"""For use on a rank. Its changes, and those to the environment, are undone after each case."""

_dies_after_reply = False


def start_warm_parent():
    """Start the process from which ranks fork, including those of the command."""
    quiet = {"GLOG_minloglevel": "1", "PYTHONWARNINGS": "ignore:No ccache found"}
    with mock.patch.dict(os.environ, quiet):
        forkserver.set_forkserver_preload(PRELOAD)
        forkserver.ensure_running()


def die_after_reply():
    """Have this rank killed as soon as it has sent the current case's result."""
    global _dies_after_reply
    _dies_after_reply = True


class Ranks:
    """A job of `size` ranks. It starts on first use, and again after a case has failed.

    Its groups are gloo's, or with `hosts` those of `paddle_comm.enable(timeout)`. Rank r is then on
    the host `hosts[r]`.
    """

    def __init__(self, size, hosts=None, timeout=120):
        self.size, self._hosts, self._timeout = size, hosts, timeout
        self._processes, self._pipes = [], []

    def run(self, function, *args):
        """Call `function(*args)` on every rank, and return their JSON results in rank order."""
        try:
            if not self._processes:
                self._start()
            for pipe in self._pipes:
                pipe.send((function, args))
            return self._receive()
        except BaseException:
            self.kill()  # The other ranks may be waiting in a collective.
            raise

    def kill(self):
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        port = free_port()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            settings = self.size, port, rank, self._hosts, self._timeout
            process = context.Process(target=_serve, args=(theirs, *settings))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def _receive(self):
        results = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            pipe = wait(waiting)[0]
            rank = self._pipes.index(pipe)
            try:
                reply = json.loads(pipe.recv_bytes())
            except (EOFError, ConnectionError):
                pytest.fail(f"rank {rank} died")
            if "traceback" in reply:
                pytest.fail(f"rank {rank} raised:\n{reply['traceback']}", pytrace=False)
            results[pipe] = reply["result"]
        return [results[pipe] for pipe in self._pipes]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _serve(pipe, size, port, rank, hosts, timeout):
    gc.freeze()  # A collection would copy every page that this rank shares with its parent.
    os.environ["MIN_GRAPH_SIZE"] = "0"  # `to_static` would otherwise run small functions eagerly.
    if hosts:
        os.environ["PADDLE_COMM_HOST"] = hosts[rank]
        paddle_comm.enable(timeout)
    _join(size, port, rank)
    while True:
        function, args = pipe.recv()
        try:
            with mock.patch.dict(os.environ), warnings.catch_warnings():
                reply = json.dumps({"result": function(*args)})
        except BaseException:
            reply = json.dumps({"traceback": traceback.format_exc()})
        patch.undo()
        pipe.send_bytes(reply.encode())
        if _dies_after_reply:
            os.kill(os.getpid(), signal.SIGKILL)
