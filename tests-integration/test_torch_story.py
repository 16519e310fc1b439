"""A timed run is saved on two ranks and resumed on three, with the same digests."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from step_timer import StepTimer
from tensor_registry import scan
from torch_optim_patch._trial.optimizers import flashoptim_on_cpu
from torch_optim_patch._trial.ranks import run_ranks


def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(9, 13), nn.Tanh(), nn.Linear(13, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, flashoptim_on_cpu(model.parameters(), quantize=False, master_weight_bits=None)


def digests(model, optimizer):
    whole = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    return scan(whole).digests()


def train_and_save(folder):
    model, optimizer = build(seed=0)
    timer = StepTimer()
    for _ in range(3):
        timer.reset(enabled=True)
        timer.mark("start")
        batch = torch.randn(4, 9)
        timer.mark("fetch")
        loss = model(batch).square().mean()
        timer.mark("fwd")
        loss.backward()
        timer.mark("bwd")
        optimizer.step()
        optimizer.zero_grad()
        timer.mark("opt")
    dcp.save({"state": list(get_state_dict(model, optimizer))}, checkpoint_id=folder)
    return digests(model, optimizer), timer.profile(num_tokens=4)


def resume(folder):
    model, optimizer = build(seed=1)
    state = list(get_state_dict(model, optimizer))
    dcp.load({"state": state}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
    return digests(model, optimizer)


def test_weights_and_state_survive_a_reshard(tmp_path):
    saved, profile = run_ranks(2, train_and_save, tmp_path)
    assert len(saved) == 4 * 4  # each parameter, its two moments and its step
    assert run_ranks(3, resume, tmp_path) == saved
    assert min(profile.values()) > 0
