"""Starts torch's gloo ranks on this machine."""

import logging
import os
import sys
import warnings
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist

from torch_optim_patch import _private
from torch_optim_patch._trial.launch import launch

_PRELOAD = ["torch_optim_patch._trial.training", _private.IMPORTED_BY_OPTIMIZERS]


def run_ranks(world_size: int, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function(*args)` on `world_size` new ranks, and return rank 0's JSON result."""
    os.environ["TRITON_INTERPRET"] = "1"  # read when the ranks' parent imports Triton
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # torchao's step takes minutes to compile
    with TemporaryDirectory() as folder:
        join = partial(_join, world_size, Path(folder, "store"))
        return launch(world_size, join, partial(function, *args), _PRELOAD)[0]


def _join(world_size: int, store_path: Path, rank: int) -> None:
    os.dup2(2, 1)  # what an optimizer prints is no part of a command's result
    warnings.simplefilter("ignore")  # each rank would repeat torch's deprecation notices
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.FileStore(str(store_path), world_size)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=60)
    )
