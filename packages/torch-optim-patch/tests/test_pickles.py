"""Pickles that version 0.1.0 wrote must keep loading, although its private modules have moved.

Each optimizer in the fixture was patched, and took one step with a gradient of ones on a 2x3
weight of ones, at a learning rate of 0.1.
"""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import torch_optim_patch
from torch_optim_patch import Adapter, OptimizerStateError, Quantized, patch, register_adapter

from . import pickled

FIXTURE = Path(__file__).with_name("fixtures") / "pickles-v1.pkl"


@pytest.fixture
def released():
    return pickle.loads(FIXTURE.read_bytes())


def step(optimizer):
    (param,) = optimizer.param_groups[0]["params"]
    param.grad = torch.ones_like(param)
    optimizer.step()
    return param.tolist()


def stepped_once(cls=torch.optim.AdamW):
    optimizer = patch(cls([torch.nn.Parameter(torch.ones(2, 3))], lr=0.1))
    step(optimizer)
    return optimizer


def test_public_classes_and_functions_load_by_reference(released):
    names = [export.__name__ for export in released["exports"]]
    assert len(names) == 8
    assert released["exports"] == [getattr(torch_optim_patch, name) for name in names]


def test_errors_and_adapters_load(released):
    assert isinstance(released["error"], OptimizerStateError)
    assert str(released["error"]) == "it has no 'exp_avg'."
    assert isinstance(released["adapter"], Adapter)
    assert released["adapter"].optimizer is released["optimizer"]


def test_quantized_state_loads_and_decodes(released):
    moment = released["quantized"]
    assert isinstance(moment, Quantized)
    assert moment.format.count(3) == len(moment.scales)
    assert moment.format.decode(moment.codes).tolist() == [1, -1, 0]
    # LoadPlanner leaves these in a state dict.
    assert released["saved_scales"].boxes == [(range(3),)]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_planner_still_plans(released, tmp_path):
    dcp.save(released["state_dict"], checkpoint_id=tmp_path)
    optimizer = stepped_once()  # The planner finds it through its state dict, while it lives.
    state = optimizer.state_dict()
    state["state"][0].clear()
    dcp.load(state, checkpoint_id=tmp_path, planner=released["planner"])
    assert torch.equal(state["state"][0]["exp_avg"], released["state_dict"]["state"][0]["exp_avg"])


def test_an_optimizer_can_be_patched_again(released):
    optimizer = released["optimizer"]
    assert "step" not in vars(optimizer)
    assert step(patch(optimizer)) == step(stepped_once())


def test_an_optimizer_that_pickled_the_patch_saves_loads_and_steps(released):
    optimizer = released["with_patch"]
    assert "step" in vars(optimizer)
    assert optimizer.step.__self__ is optimizer.state_dict.__self__
    assert list(optimizer.state_dict()["state"][0]) == ["step", "exp_avg", "exp_avg_sq"]
    optimizer.load_state_dict(released["state_dict"])
    assert step(optimizer) == step(stepped_once())


def test_an_optimizer_that_pickled_the_patch_saves_quantized_state(released):
    register_adapter(pickled.Int8, pickled.Int8Adapter)
    entry = released["with_quantized_patch"].state_dict()["state"][0]
    assert entry["gradient::int8"].tolist() == [[127] * 3] * 2


def test_new_pickles_name_only_the_patch_itself():
    assert b"torch_optim_patch" not in pickle.dumps(stepped_once())
    assert b"torch_optim_patch" not in pickle.dumps(stepped_once().state_dict())
    data = pickle.dumps(stepped_once(pickled.PicklesItsAttributes))
    assert data.count(b"torch_optim_patch.") == 1


@pytest.mark.parametrize("cls", [torch.optim.AdamW, pickled.PicklesItsAttributes])
def test_a_deep_copy_has_its_own_state(cls):
    optimizer = stepped_once(cls)
    duplicate = copy.deepcopy(optimizer)
    step(optimizer)
    assert duplicate.state_dict()["state"][0]["step"] == 1
