"""Small models for the demo to train, one for each framework. Each learns to copy its input."""

import random
from collections.abc import Callable
from enum import StrEnum
from typing import Any, NamedTuple

BATCH, LENGTH, VOCABULARY, WIDTH = 16, 64, 256, 128

Batch = list[list[int]]


class Framework(StrEnum):
    TORCH = "torch"
    PADDLE = "paddle"
    PYTHON = "python"


class Workload(NamedTuple):
    """The phases of a step. `forward` returns the loss, which `backward` takes."""

    model: str
    forward: Callable[[Batch], Any]
    backward: Callable[[Any], None]
    update: Callable[[], None]


def fetch(rng: random.Random) -> Batch:
    return [rng.choices(range(VOCABULARY), k=LENGTH) for _ in range(BATCH)]


def _torch() -> Workload:
    import torch
    from torch import nn

    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), block, nn.Linear(WIDTH, VOCABULARY))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=3e-3)

    def forward(batch: Batch) -> Any:
        ids = torch.tensor(batch, device=device)
        return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return Workload("one-layer transformer", forward, torch.Tensor.backward, update)


def _paddle() -> Workload:
    import paddle
    from paddle import nn

    paddle.seed(0)
    block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), block, nn.Linear(WIDTH, VOCABULARY))
    optimizer = paddle.optimizer.AdamW(3e-3, parameters=model.parameters())

    def forward(batch: Batch) -> Any:
        ids = paddle.to_tensor(batch)
        return nn.functional.cross_entropy(model(ids), ids)

    def update() -> None:
        optimizer.step()
        optimizer.clear_grad()

    return Workload("one-layer transformer", forward, paddle.Tensor.backward, update)


def _python() -> Workload:
    table = [0.0] * VOCABULARY
    gradient = [0.0] * VOCABULARY
    errors: list[tuple[int, float]] = []

    def forward(batch: Batch) -> float:
        errors[:] = [(token, table[token] - token) for row in batch for token in row]
        return sum(error**2 for _, error in errors) / len(errors)

    def backward(_: float) -> None:
        for token, error in errors:
            gradient[token] += 2 * error / len(errors)

    def update() -> None:
        table[:] = [value - 20 * slope for value, slope in zip(table, gradient, strict=True)]
        gradient[:] = [0.0] * VOCABULARY

    return Workload("lookup table", forward, backward, update)


WORKLOADS = {Framework.TORCH: _torch, Framework.PADDLE: _paddle, Framework.PYTHON: _python}
