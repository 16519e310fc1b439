"""Two hosts on one machine: network namespaces that a veth pair joins. Making them needs root."""

import ctypes
import itertools
import json
import multiprocessing
import os
import secrets
import signal
import subprocess
import sys
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import paddle_comm

HOSTS = "aabb"
"""Each rank's host."""
ADDRESSES = {"a": "192.0.2.1", "b": "192.0.2.2"}  # They exist only inside the namespaces.
INTERFACE = "cable"


def ip(*words):
    done = subprocess.run(["ip", *words], capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"ip {' '.join(words)}: {done.stderr}These tests need root."
    return done.stdout


class Cluster:
    """Runs jobs of four ranks, two on each host."""

    def __init__(self, stack, folder):
        self._stack, self._folder, self._ports = stack, folder, itertools.count(20000, 10)
        self._names = {host: f"paddle-comm-{secrets.token_hex(4)}-{host}" for host in ADDRESSES}
        for name in self._names.values():
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        first, second = (["name", INTERFACE, "netns", name] for name in self._names.values())
        ip("link", "add", *first, "type", "veth", "peer", *second)
        for host, name in self._names.items():
            ip("-n", name, "address", "add", f"{ADDRESSES[host]}/24", "dev", INTERFACE)
            for interface in "lo", INTERFACE:
                ip("-n", name, "link", "set", interface, "up")

    def start(self, kind, function, *args):
        """Start `function(kind, *args)` on each rank. Return a function that gives the results.

        With the kind "backend" Paddle's groups are paddle-comm's, and otherwise they are gloo's.
        The result of a rank that died is None. With `ranks`, only the first so many are awaited.
        """
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["paddle", "pytest", "numpy.testing"])
        port, pipes = next(self._ports), []
        for rank, host in enumerate(HOSTS):
            ours, theirs = context.Pipe()
            settings = theirs, self._names[host], port, rank, kind, function, args
            process = context.Process(target=_serve, args=settings)
            process.start()
            theirs.close()
            self._stack.callback(process.join)
            self._stack.callback(process.kill)
            pipes.append(ours)
        return lambda ranks=None: [_receive(pipe) for pipe in pipes[:ranks]]

    def run(self, kind, function, *args):
        return self.start(kind, function, *args)()

    def run_program(self, path):
        """Run a script on each rank, with no launcher to stop the survivors of a failure."""
        port = next(self._ports)
        started = [
            self._start_python(host, [path], _rank_settings(port, rank), f"rank{rank}")
            for rank, host in enumerate(HOSTS)
        ]
        return [finish() for finish in started]

    def launch(self, path):
        """Run a script under Paddle's launcher, on each host."""
        master, started = f"{ADDRESSES['a']}:{next(self._ports)}", []
        for node, (host, address) in enumerate(ADDRESSES.items()):
            words = ["-m", "paddle.distributed.launch", "--nnodes=2", "--nproc_per_node=2"]
            words += [f"--master={master}", f"--host={address}", f"--rank={node}"]
            words += [f"--log_dir=logs-{host}", path]
            started.append(self._start_python(host, words, _host_settings(host), host))
        return [finish() for finish in started]

    def _start_python(self, host, words, settings, name):
        """Return a function that waits, and gives the exit status and the output."""
        log = self._folder / f"{name}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                ["ip", "netns", "exec", self._names[host], sys.executable, *words],
                env=os.environ | settings,
                cwd=self._folder,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self._stack.callback(_end_session, process)
        return lambda: (process.wait(), log.read_text())

    def bytes_sent(self, host):
        (link,) = json.loads(ip("-n", self._names[host], "-j", "-s", "link", "show", INTERFACE))
        return link["stats64"]["tx"]["bytes"]


def _host_settings(host):
    # The namespaces share a kernel, and so could share memory.
    return {"GLOO_SOCKET_IFNAME": INTERFACE, "PADDLE_COMM_HOST": host}


def _rank_settings(port, rank):
    endpoints = [f"{ADDRESSES[host]}:{port + peer}" for peer, host in enumerate(HOSTS)]
    return _host_settings(HOSTS[rank]) | {
        "PADDLE_DISTRI_BACKEND": "gloo",
        "PADDLE_TRAINER_ID": str(rank),
        "PADDLE_TRAINERS_NUM": str(len(HOSTS)),
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
    }


def _end_session(process):
    if process.poll() is None:
        process.terminate()  # Paddle's launcher then stops its ranks.
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _receive(pipe):
    try:
        reply = json.loads(pipe.recv_bytes())
    except (EOFError, ConnectionError):
        return None
    if "traceback" in reply:
        pytest.fail(reply["traceback"], pytrace=False)
    return reply["result"]


def _serve(pipe, namespace, port, rank, kind, function, args):
    import paddle

    try:
        with Path("/run/netns", namespace).open() as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
        os.environ.update(_rank_settings(port, rank))
        if kind == "backend":
            paddle_comm.enable()
        paddle.distributed.init_parallel_env()
        reply = {"result": function(kind, *args)}
    except BaseException:
        reply = {"traceback": f"rank {rank}: {traceback.format_exc()}"}
    pipe.send_bytes(json.dumps(reply).encode())
    pipe.poll(None)  # A rank that left would look dead to the others.


@pytest.fixture
def cluster(tmp_path):
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path)
