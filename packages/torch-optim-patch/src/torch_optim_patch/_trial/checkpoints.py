"""Saves and loads a trial with torch's own calls, in each form that they offer."""

from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

CheckpointForm = Literal["sharded", "async", "flattened", "full", "full everywhere"]

_FULL_FILE = "full.pt"


def save(model: Any, optimizer: Any, folder: Path, form: CheckpointForm = "sharded") -> None:
    state = _state(model, optimizer, form)
    if form == "async":
        future: Any = dcp.async_save(state, checkpoint_id=folder)
        future.result()
    elif not form.startswith("full"):
        dcp.save(state, checkpoint_id=folder)
    elif dist.get_rank() == 0:
        torch.save(state, folder / _FULL_FILE)
    dist.barrier()


def load(
    model: Any, optimizer: Any, folder: Path, form: CheckpointForm = "sharded", planner: Any = None
) -> None:
    if not form.startswith("full"):
        state = _state(model, optimizer, form)
        dcp.load(state, checkpoint_id=folder, planner=planner)
    elif form == "full" and dist.get_rank() > 0:
        state = {"model": {}, "optimizer": {}}
    else:
        state = torch.load(folder / _FULL_FILE, weights_only=True)
    options = _options(form)
    options.broadcast_from_rank0 = form == "full"
    set_model_state_dict(model, state["model"], options=options)
    set_optimizer_state_dict(model, optimizer, state["optimizer"], options=options)


def _state(model: Any, optimizer: Any, form: CheckpointForm) -> dict[str, Any]:
    weights, state = get_state_dict(model, optimizer, options=_options(form))
    return {"model": weights, "optimizer": state}


def _options(form: CheckpointForm) -> StateDictOptions:
    return StateDictOptions(
        full_state_dict=form.startswith("full"), flatten_optimizer_state_dict=form == "flattened"
    )
