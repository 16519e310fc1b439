"""The model behind the files in `fixtures`. Those were written by a release: never remake them."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

FIXTURES = Path(__file__).parent / "fixtures"


def stored_model(scale=1):
    model = nn.Module()
    model.weight = nn.Parameter(torch.arange(6.0).view(2, 3) * scale)
    model.tied, model.column = model.weight, model.weight.detach()[:, 1]
    model.cache = {
        "phase": torch.tensor([1j * scale], dtype=torch.complex128),
        "mask": torch.tensor([scale == 1, False]),
        "sparse": (torch.eye(2) * scale).to_sparse(),
        "later": torch.empty(2, device="meta"),
    }
    model.again = model.cache
    model.floats = [0.1 * scale, np.float32(0.1 * scale), float("inf") * scale]
    model.step, model.name = 7, "é"
    return model
