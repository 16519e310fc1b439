"""State that format version 1 stored must keep loading.

Each entry of `state-v1.npz` is a full state dict's, saved on two ranks after three steps. Beside it
is the first moment, as the library itself decoded it there.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from torch_optim_patch._trial.optimizers import OptimizerSpec

FIXTURES = Path(__file__).with_name("fixtures")
pytestmark = pytest.mark.slow

SHAPE = (2, 2176)  # whose shards end in half a block
NAMES = [
    "bitsandbytes.optim:Lion8bit",
    *(f"torchao.optim:AdamW{bits}" for bits in ["8bit", "4bit", "Fp8"]),
]


def first_moment(state):
    if "state1" not in state:
        return state["exp_avg"].dequantize().flatten()
    from bitsandbytes.functional import dequantize_blockwise

    codes, scales, table = (state[key] for key in ("state1", "absmax1", "qmap1"))
    return dequantize_blockwise(codes.flatten(), absmax=scales, code=table, blocksize=256)


def load(name, entry, param):
    optimizer = OptimizerSpec(name)([param])
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: entry}})
    return optimizer.state[param]


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def load_fixture(name):
    with np.load(FIXTURES / "state-v1.npz") as stored:
        keys = [key for key in stored if key.startswith(name)]
        entry = {key.partition(" ")[2]: torch.tensor(stored[key]) for key in keys}
    expected = entry.pop("first moment").float()
    state = load(name, entry, torch.nn.Parameter(torch.zeros(SHAPE)))
    return distance(first_moment(state)[::8], expected)


def load_flashoptim_fixture():
    stored = json.loads((FIXTURES / "scales-v1.json").read_text())
    entry = {
        k: torch.tensor(values, dtype=getattr(torch, dtype))
        for k, (dtype, values) in stored["state"].items()
    }
    state = load("flashoptim:FlashLion", entry, torch.nn.Parameter(torch.zeros(5, 15).bfloat16()))
    assert state["error_bits"].tolist() == stored["state"]["error_bits"][1]
    return distance(state["exp_avg"].materialize(), torch.tensor(stored["exp_avg"]))


@pytest.mark.on_ranks(1)
@pytest.mark.parametrize("name", NAMES)
def test_version_1_loads(name):
    assert load_fixture(name) < 0.025


@pytest.mark.on_ranks(1)
def test_flashoptims_version_1_loads():
    assert load_flashoptim_fixture() < 0.025
