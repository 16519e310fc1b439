"""Saving and loading 8-bit state on two ranks, beside unpatched flashoptim.

The shards are even, which is all that the peer can save. No kernel runs while the clock does.
"""

import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from torch_optim_patch import patch_flashoptim_uneven_shard_support
from torch_optim_patch._trial.optimizers import flashoptim_on_cpu
from torch_optim_patch._trial.ranks import run_ranks
from torch_optim_patch._trial.training import Trial

SHAPES = [(2048, 1024), (1024,)] * 12


def random_state(shard):
    """Training to get this much state would take hours in Triton's interpreter."""
    state = {"step": torch.tensor(3), "error_bits": torch.zeros_like(shard)}
    for moment in "exp_avg", "exp_avg_sq":
        state[f"{moment}::quantized"] = torch.randint(127, shard.shape, dtype=torch.int8)
        state[f"{moment}::scales"] = torch.rand(shard.numel() // 32).half().view(torch.bfloat16)
    return state


def build(patched):
    def make(params):
        optimizer = flashoptim_on_cpu(params, patched=False)
        # A subclass each, since the patch changes the class.
        optimizer.__class__ = type("FlashAdamW", (type(optimizer),), {})
        if patched:
            patch_flashoptim_uneven_shard_support(optimizer)
        return optimizer

    model, optimizer = Trial(make, SHAPES, torch.bfloat16).build(seed=0)
    states = {i: random_state(p.to_local()) for i, p in enumerate(model.parameters())}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": states})
    return model, optimizer


def save(model, optimizer, folder):
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)


def load(model, optimizer, folder):
    state = get_optimizer_state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, state)


def measure(root):
    contenders = {"stock": build(patched=False), "patched": build(patched=True)}
    results = {name: {"save ms": [], "load ms": [], "size MB": []} for name in contenders}
    for turn in range(9):
        for name, pair in contenders.items():
            folder = root / f"{name}-{turn}"
            for action in save, load:
                dist.barrier()
                start = time.perf_counter()
                action(*pair, folder)
                dist.barrier()
                results[name][f"{action.__name__} ms"].append((time.perf_counter() - start) * 1e3)
            results[name]["size MB"].append(sum(f.stat().st_size for f in folder.iterdir()) / 1e6)
    return results


if __name__ == "__main__":
    with TemporaryDirectory() as root:
        results = run_ranks(2, measure, Path(root))
    print(f"{'':10}{'stock':>10}{'patched':>10}{'ratio':>8}")
    for quantity in results["stock"]:
        stock, patched = (median(results[name][quantity]) for name in ("stock", "patched"))
        print(f"{quantity:10}{stock:10.1f}{patched:10.1f}{patched / stock:8.2f}")
