"""The contract that NeMo's callers test, with the stand-ins that they use."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed.tensor

from torch_optim_patch import patch_flashoptim_uneven_shard_support as patch


@pytest.fixture
def optimizer_class():
    class Optimizer:
        @staticmethod
        def _wrap_state_as_dtensor(state, param):
            raise AssertionError("the original ran")

    return Optimizer


def test_other_optimizers_are_left_alone():
    optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
    before = dict(vars(type(optimizer))), dict(vars(optimizer))
    patch(optimizer)
    assert (dict(vars(type(optimizer))), dict(vars(optimizer))) == before


def test_a_second_call_keeps_the_function(optimizer_class):
    patch(optimizer_class())
    replacement = optimizer_class._wrap_state_as_dtensor
    patch(optimizer_class())
    assert optimizer_class._nemo_patched_uneven_shard is True
    assert optimizer_class._wrap_state_as_dtensor is replacement
    assert isinstance(vars(optimizer_class)["_wrap_state_as_dtensor"], staticmethod)


def test_it_takes_over_from_nemos_own_patch(optimizer_class):
    optimizer_class._nemo_patched_uneven_shard = True
    patch(optimizer_class())
    state = {"moment": (moment := torch.ones(3))}
    optimizer_class._wrap_state_as_dtensor(state, torch.ones(3))
    assert state["moment"] is moment


def test_only_tensors_shaped_like_the_shard_are_wrapped(optimizer_class, monkeypatch):
    class StandIn:
        @staticmethod
        def from_local(local_tensor, mesh, placements, *, shape, stride):
            return local_tensor, mesh, placements, shape, stride

    patch(optimizer_class())
    monkeypatch.setattr(torch.distributed.tensor, "DTensor", StandIn)
    param = SimpleNamespace(
        device_mesh=object(), placements=object(), shape=torch.Size([5, 8]), stride=lambda: (8, 1)
    )
    others = {"step": torch.tensor(3), "exp_avg::scales": torch.ones(2), "count": 7}
    moment = torch.ones(5, 8)
    state = {"exp_avg": moment, **others}
    optimizer_class._wrap_state_as_dtensor(state, param)
    assert state.pop("exp_avg") == (moment, param.device_mesh, param.placements, (5, 8), (8, 1))
    assert state == others
