"""Starts torch's gloo ranks on this machine."""

import errno
import gc
import logging
import os
import sys
import warnings
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

import torch
import torch.distributed as dist

from torch_optim_patch import _private
from torch_optim_patch._trial.launch import RankError, launch

PRELOAD = ["torch_optim_patch._trial.training", _private.IMPORTED_BY_OPTIMIZERS]

_FULL_DISK = (
    os.strerror(errno.ENOSPC),
    os.strerror(errno.EDQUOT),
    # `torch.save` drops the cause of a failed write, and reports one of these.
    "file write failed",
    "iostream error",
)


def run_ranks(world_size: int, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function(*args)` on `world_size` new ranks, and return rank 0's JSON result.

    Raises:
        RankError: A rank raised or died.
        OSError: A rank ran out of disk space, which says nothing about the optimizer.
    """
    set_rank_environment()
    with TemporaryDirectory() as folder:
        join = partial(join_group, world_size, Path(folder, "store"))
        try:
            return launch(world_size, join, partial(function, *args), PRELOAD)[0]
        except RankError as error:
            details = "\n".join([str(error), *getattr(error, "__notes__", [])])
            if any(text in details for text in _FULL_DISK):
                raise OSError(
                    f"the disk of {gettempdir()} is full. Free some space, or set TMPDIR."
                ) from error
            raise


def set_rank_environment() -> None:
    """Set the variables that must be in place before the ranks' parent process starts."""
    os.environ["TRITON_INTERPRET"] = "1"  # read when that process imports Triton
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # torchao's step takes minutes to compile


def join_group(world_size: int, store_path: Path, rank: int) -> None:
    """Set up a new process as one quiet, single-threaded gloo rank."""
    gc.freeze()  # or the first collection would copy the parent's entire heap
    os.dup2(2, 1)  # what an optimizer prints is not part of a command's result
    warnings.simplefilter("ignore")  # each rank would repeat torch's deprecation notices
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.FileStore(str(store_path), world_size)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=60)
    )
