"""Starts gloo ranks on this machine."""

import json
import multiprocessing
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist

from torch_optim_patch import _private

_PRELOAD = ["torch.distributed.checkpoint.state_dict", _private.IMPORTED_BY_OPTIMIZERS]


class RankError(RuntimeError):
    """A rank raised or died. The message is the cause, and a note holds its traceback."""


def run_ranks(world_size: int, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function(*args)` on each of `world_size` new ranks, and give rank 0's JSON result."""
    os.environ["TRITON_INTERPRET"] = "1"  # read when the ranks' parent imports Triton
    # Ranks that fork from one warm parent start in a fraction of the time of spawned ones.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOAD)
    with TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [
            context.Process(target=_main, args=(rank, world_size, folder, function, args))
            for rank in range(world_size)
        ]
        try:
            for process in ranks:
                process.start()
            running = {process.sentinel: process for process in ranks}
            while running:
                process = running.pop(wait(running)[0])  # type: ignore[arg-type]
                process.join()
                if process.exitcode:
                    raise _first_failure(folder, process.exitcode)
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()
        return json.loads((folder / "0.result").read_text())


def _first_failure(folder: Path, exit_code: int) -> RankError:
    failures = sorted(folder.glob("*.failure"), key=lambda file: file.stat().st_mtime_ns)
    if not failures:
        return RankError(f"a rank died with exit code {exit_code}")
    cause, trace = json.loads(failures[0].read_text())
    error = RankError(cause)
    error.add_note(trace)
    return error


def _main(
    rank: int, world_size: int, folder: Path, function: Callable[..., Any], args: tuple[Any, ...]
) -> None:
    warnings.simplefilter("ignore", FutureWarning)  # each rank would repeat them
    torch.set_num_threads(1)
    try:
        store = dist.FileStore(str(folder / "store"), world_size)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=60)
        )
        (folder / f"{rank}.result").write_text(json.dumps(function(*args)))
        dist.barrier()
    except BaseException as error:  # DCP's own exception is not an Exception
        draft = folder / f"{rank}.draft"
        draft.write_text(json.dumps([f"{type(error).__name__}: {error}", traceback.format_exc()]))
        draft.rename(draft.with_suffix(".failure"))
        sys.exit(1)
    dist.destroy_process_group()
