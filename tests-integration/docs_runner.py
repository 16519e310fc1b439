"""Runs the manual's examples, each in forks of one process that has imported their framework.

`Runner` starts this file as a program. They exchange one line of JSON for each job.
"""

import gc
import io
import json
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import traceback
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path

PRELOAD = {
    "paddle": ["paddle", "rich.console", "typer"],
    "torch": [
        "bitsandbytes",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torchao.optim",
        "typer",
    ],
}
SETTINGS = {
    "COLUMNS": "80",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",  # a pool of threads would not survive a fork
    # `torch-optim-patch check` sets these before its ranks import torch.
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
}


class Runner:
    def __init__(self, framework):
        self._process = subprocess.Popen(
            [sys.executable, __file__, framework],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | SETTINGS,
            text=True,
            start_new_session=True,
        )

    def python(self, folder, page, blocks, ranks):
        """Run (line, source) pairs in one namespace. Return what each printed, by rank."""
        job = {"page": str(page), "blocks": blocks, "ranks": ranks}
        statuses, _, errors = self._ask(folder, job)
        assert statuses == [0] * ranks, errors
        return [json.loads((folder / f".printed{rank}").read_text()) for rank in range(ranks)]

    def command(self, folder, words):
        """Return the exit status, standard output and standard error."""
        (status,), output, errors = self._ask(folder, {"words": words, "ranks": 1})
        return status, output, errors

    def close(self):
        with self._process, suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _ask(self, folder, job):
        streams = [folder / ".stdout", folder / ".stderr"]
        for stream in streams:
            stream.write_text("")
        print(json.dumps(job | {"folder": str(folder)}), file=self._process.stdin, flush=True)
        statuses = json.loads(self._process.stdout.readline())
        return statuses, *(stream.read_text() for stream in streams)


def serve(framework):
    with redirect_stdout(sys.stderr):
        for module in PRELOAD[framework]:
            import_module(module)
    gc.freeze()  # or each fork's first collection would copy the whole heap
    for job in map(json.loads, sys.stdin):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        running = {fork(job, rank, port) for rank in range(job["ranks"])}
        statuses = []
        while running:
            pid, status = os.wait()
            running.discard(pid)
            statuses.append(os.waitstatus_to_exitcode(status))
            for peer in running if status else ():  # or it would wait for the failed rank
                os.kill(peer, signal.SIGKILL)
        print(json.dumps(statuses), flush=True)


def fork(job, rank, port):
    if pid := os.fork():
        return pid
    status = 1
    try:
        signal.alarm(240)
        os.chdir(job["folder"])
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for number, name in (1, ".stdout"), (2, ".stderr"):
            os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND), number)
        if "words" in job:
            run_command(*job["words"])
        else:
            run_blocks(job["page"], job["blocks"], rank, job["ranks"], port)
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status if isinstance(status, int) else 1)


def run_command(package, *arguments):
    # This process is already the warm parent that a command would start for its ranks.
    forking = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda method=None: forking
    sys.argv = [package, *arguments]
    runpy.run_module(package.replace("-", "_"), run_name="__main__")


def run_blocks(page, blocks, rank, ranks, port):
    """The names in the `__all__` of context.py are given, and its `check` sees the outcome."""
    if ranks > 1:
        os.environ.update(as_a_launcher_sets(rank, ranks, port))
    sys.path.insert(0, str(Path.cwd()))
    context = vars(import_module("context")) if Path("context.py").exists() else {}
    names = {"__name__": "__main__"} | {name: context[name] for name in context.get("__all__", ())}
    printed = []
    for line, source in blocks:
        with redirect_stdout(io.StringIO()) as output:
            exec(compile("\n" * (line - 1) + source, page, "exec"), names)
        printed.append(output.getvalue())
    if "check" in context:
        context["check"](names)
    Path(f".printed{rank}").write_text(json.dumps(printed))


def as_a_launcher_sets(rank, ranks, port):
    endpoints = [f"127.0.0.1:{port + peer}" for peer in range(ranks)]  # only the first is opened
    return {
        **dict.fromkeys(["RANK", "LOCAL_RANK", "PADDLE_TRAINER_ID"], str(rank)),
        **dict.fromkeys(["WORLD_SIZE", "PADDLE_TRAINERS_NUM"], str(ranks)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
        "PADDLE_DISTRI_BACKEND": "gloo",
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
    }


if __name__ == "__main__":
    serve(sys.argv[1])
