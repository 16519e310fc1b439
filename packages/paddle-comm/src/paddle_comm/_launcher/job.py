"""What to run, the environment that each rank gets, and how a job ended."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

_BOOT = Path(__file__).with_name("boot")
_DEFAULTS = {
    "OMP_NUM_THREADS": "1",  # Paddle sets this too, but after NumPy has started its threads.
    "GLOO_SOCKET_IFNAME": "lo",
    "PADDLE_AUTO_CLUSTER": "0",
}
_MAX_TIMEOUT_MS = 2**31 - 1  # NCCL's groups take it as a C int.


@dataclass(frozen=True, kw_only=True)
class Job:
    arguments: list[str]
    """What follows `python`."""
    ranks: int
    threads: int | None
    timeout: float | None
    grace: float
    """The seconds between asking a rank to stop and killing it."""
    is_labelled: bool


class Outcome(NamedTuple):
    status: int
    """An exit status, or minus the signal that the launcher got and that ended the job."""
    message: str = ""


@contextmanager
def environments(job: Job) -> Iterator[list[dict[str, str]]]:
    """Yield each rank's environment, and meanwhile keep other jobs from taking its ports."""
    with ExitStack() as stack:
        master, *endpoints = (_reserve_port(stack) for _ in range(job.ranks + 1))
        common = _DEFAULTS | os.environ
        common.update(
            PADDLE_MASTER=master,
            PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
            PADDLE_NNODES="1",
            PADDLE_TRAINERS_NUM=str(job.ranks),
            PADDLE_GLOBAL_SIZE=str(job.ranks),
            PADDLE_LOCAL_SIZE=str(job.ranks),
            POD_NAME="paddle-comm",  # With it, `dist.to_static` calls `fleet.init`.
            PYTHONPATH=os.pathsep.join(filter(None, [str(_BOOT), os.environ.get("PYTHONPATH")])),
        )
        if job.threads:
            common["OMP_NUM_THREADS"] = str(job.threads)
        if job.timeout:
            milliseconds = min(max(job.timeout * 1000, 1), _MAX_TIMEOUT_MS)
            common["PADDLE_PG_TIMEOUT"] = str(round(milliseconds))
        rank_names = ["PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK"]
        rank_names += ["PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"]
        if any(distributions(name="paddlepaddle-gpu")):
            rank_names.append("FLAGS_selected_gpus")
        else:
            common["PADDLE_DISTRI_BACKEND"] = "gloo"
        yield [
            {**common, **dict.fromkeys(rank_names, str(rank)), "PADDLE_CURRENT_ENDPOINT": endpoint}
            for rank, endpoint in enumerate(endpoints)
        ]


def _reserve_port(stack: ExitStack) -> str:
    """Linux gives a bound port to no one else, but lets a server that asks for it share it."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{holder.getsockname()[1]}"
