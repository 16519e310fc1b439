"""A training run under FSDP2 whose gradients are the same, to the bit, at every world size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

STEPS_BEFORE, STEPS_AFTER = 3, 2

Weights = list[list[float]]


class Probe(nn.Module):
    """Its loss is `sum(p * g)`, so its gradient is `g`, which depends on the step alone."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.weights = nn.ParameterList(
            (torch.randn(shape, generator=generator) / 100).to(dtype) for shape in shapes
        )

    def forward(self, step: int) -> torch.Tensor:
        terms = [(p * gradient(p.shape, step).to(p.dtype)).sum() for p in self.weights]
        return torch.stack(terms).sum()


def gradient(shape: Sequence[int], step: int) -> torch.Tensor:
    """Normal values of five significant bits, which ranks can average without rounding."""
    generator = torch.Generator().manual_seed(1000 + step)
    fraction, exponent = torch.frexp(torch.randn(tuple(shape), generator=generator))
    return torch.ldexp((fraction * 32).round() / 32, exponent)


@dataclass(frozen=True)
class Trial:
    """Its methods run on every rank."""

    make_optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer]
    shapes: Sequence[tuple[int, ...]]
    dtype: torch.dtype = torch.float32

    def train_and_save(self, folder: Path) -> tuple[Weights, Weights]:
        """Train without a break, saving on the way. Gives the weights at the save and the end."""
        model, optimizer = self.build(seed=0)
        saved = self.train(model, optimizer, range(STEPS_BEFORE))
        dcp.save(_state(model, optimizer), checkpoint_id=folder)
        return saved, self.finish(model, optimizer)

    def resume(self, folder: Path) -> Weights:
        """Load the checkpoint into another model and finish the run. Gives the last weights."""
        model, optimizer = self.build(seed=1)
        state = _state(model, optimizer)
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        return self.finish(model, optimizer)

    def build(self, seed: int) -> tuple[nn.Module, torch.optim.Optimizer]:
        model = Probe(self.shapes, self.dtype, seed)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        # In float32, FSDP asks gloo for an average, which torch 2.7 does not compute.
        fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float64))
        return model, self.make_optimizer(list(model.parameters()))

    def train(self, model: nn.Module, optimizer: torch.optim.Optimizer, steps: range) -> Weights:
        for step in steps:
            model(step).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [_whole(param).flatten().tolist() for param in model.parameters()]

    def finish(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> Weights:
        return self.train(model, optimizer, range(STEPS_BEFORE, STEPS_BEFORE + STEPS_AFTER))


def update_error(start: Weights, expected: Weights, actual: Weights) -> float:
    """The worst parameter's `|update - expected| / |expected|`. Lost AdamW state gives near 0.8."""
    errors = []
    for weights in zip(start, expected, actual, strict=True):
        before, wanted, got = torch.tensor(weights, dtype=torch.float64)
        errors.append((got - wanted).norm() / (wanted - before).norm())
    return torch.stack(errors).max().item()


def _state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def _whole(param: Any) -> Any:
    return param.full_tensor() if hasattr(param, "full_tensor") else param
