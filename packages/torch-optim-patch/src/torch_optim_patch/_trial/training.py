"""A training run under FSDP2 whose gradients are the same, to the bit, at every world size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from torch_optim_patch._sharding.shard import full_tensor
from torch_optim_patch._trial.checkpoints import CheckpointForm, load, save

STEPS_BEFORE, STEPS = 3, 5

Weights = list[list[float]]


class FixedGradientModel(nn.Module):
    """A model whose loss is `sum(p * g)`, so that its gradient `g` depends only on the step."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.weights = nn.ParameterList(
            (torch.randn(shape, generator=generator, device="cpu") / 100).to(dtype)
            for shape in shapes
        )

    def forward(self, step: int) -> torch.Tensor:
        terms = [(p * gradient(p.shape, step).to(p)).sum() for p in self.weights]
        return torch.stack(terms).sum()


def gradient(shape: Sequence[int], step: int) -> torch.Tensor:
    """Return normal values with five significant bits, which ranks average without rounding."""
    generator = torch.Generator().manual_seed(1000 + step)
    fraction, exponent = torch.frexp(torch.randn(tuple(shape), generator=generator, device="cpu"))
    return torch.ldexp((fraction * 32).round() / 32, exponent)


@dataclass(frozen=True)
class Trial:
    """A short training run with one optimizer. Call its methods on every rank."""

    make_optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer]
    shapes: Sequence[tuple[int, ...]]
    dtype: torch.dtype = torch.float32
    device: str = "cpu"

    def run(self) -> Weights:
        """Train without interruption, and return the final weights."""
        return self.train(*self.build(seed=0), range(STEPS))

    def run_unsharded(self) -> tuple[Weights, Weights]:
        """Train without FSDP, and return the initial and the final weights."""
        model = FixedGradientModel(self.shapes, self.dtype, seed=0).to(self.device)
        optimizer = self.make_optimizer(list(model.parameters()))
        return self.train(model, optimizer, range(0)), self.train(model, optimizer, range(STEPS))

    def train_and_save(
        self, folder: Path, form: CheckpointForm = "sharded"
    ) -> tuple[Weights, Weights]:
        """Train and save on the way. Return the weights at the save and at the end."""
        model, optimizer = self.build(seed=0)
        saved = self.train(model, optimizer, range(STEPS_BEFORE))
        save(model, optimizer, folder, form)
        return saved, self.finish(model, optimizer)

    def resume(self, folder: Path, form: CheckpointForm = "sharded") -> Weights:
        """Load the checkpoint into a new model, finish the run, and return the final weights."""
        model, optimizer = self.build(seed=1)
        self.train(model, optimizer, range(0))
        load(model, optimizer, folder, form)
        return self.finish(model, optimizer)

    def build(self, seed: int) -> tuple[nn.Module, torch.optim.Optimizer]:
        model = FixedGradientModel(self.shapes, self.dtype, seed)
        mesh = init_device_mesh(self.device, (dist.get_world_size(),))
        # In float32, FSDP asks gloo for an average, which torch 2.7 does not compute.
        fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float64))
        return model, self.make_optimizer(list(model.parameters()))

    def train(self, model: nn.Module, optimizer: torch.optim.Optimizer, steps: range) -> Weights:
        if hasattr(optimizer, "train"):  # schedule-free optimizers need this
            optimizer.train()
        for step in steps:
            model(step).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [full_tensor(param).flatten().tolist() for param in model.parameters()]

    def finish(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> Weights:
        return self.train(model, optimizer, range(STEPS_BEFORE, STEPS))


def update_error(start: Weights, expected: Weights, actual: Weights) -> float:
    """Return the worst parameter's `|update - expected update| / |expected update|`.

    For scale, losing all of AdamW's state gives about 0.8.
    """
    errors = []
    for weights in zip(start, expected, actual, strict=True):
        before, wanted, got = torch.tensor(weights, dtype=torch.float64, device="cpu")
        distance = (got - wanted).norm()
        # An exact result has no error, even if the expected update is zero.
        errors.append(distance if distance == 0 else distance / (wanted - before).norm())
    return torch.stack(errors).max().item()
