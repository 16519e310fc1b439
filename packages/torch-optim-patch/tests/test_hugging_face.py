"""Pretrained distilgpt2, whose 50,257 tied rows shard unevenly, from two ranks to three."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from torch_optim_patch import patch
from torch_optim_patch._sharding.shard import full_tensor
from torch_optim_patch._trial.checkpoints import load, save
from torch_optim_patch._trial.optimizers import OptimizerSpec
from torch_optim_patch._trial.ranks import run_ranks
from torch_optim_patch._trial.training import update_error

pytestmark = [pytest.mark.hub, pytest.mark.slow]

MODEL = "distilbert/distilgpt2"
SPEC = OptimizerSpec("bitsandbytes.optim:AdamW8bit", {"lr": 1e-4}, patched=False)


@pytest.fixture(scope="module")
def folder_of_model():
    from huggingface_hub import snapshot_download

    return snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"])


def pretrained(path):
    """Return the first layer, with only the first 256 of its 768 features."""
    from safetensors.torch import load_file
    from transformers import GPT2Config, GPT2LMHeadModel

    weights = load_file(f"{path}/model.safetensors")
    model = GPT2LMHeadModel(GPT2Config.from_pretrained(path, n_layer=1, n_embd=256, n_head=4))
    for name, param in model.named_parameters():
        param.data.copy_(weights[name][tuple(map(slice, param.shape))])
    return model.eval()


def train(model, optimizer, steps):
    """Train with the same batch on every rank, and return a sample of each weight."""
    for step in steps:
        ids = torch.randint(50257, (1, 8), generator=torch.Generator().manual_seed(step))
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    flat = (full_tensor(param.detach()).flatten() for param in model.parameters())
    return [weights[:: max(len(weights) // 4001, 1)].tolist() for weights in flat]


def in_a_plain_loop(path, folder, resume):
    model = pretrained(path)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in *model.transformer.h, model:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float64))
    optimizer = patch(SPEC(model.parameters()))
    start = train(model, optimizer, range(0 if resume else 2))
    (load if resume else save)(model, optimizer, folder)
    return start, train(model, optimizer, range(2, 3))


def through_accelerate(path, folder, resume):
    from accelerate import (
        Accelerator,
        DistributedType,
        FullyShardedDataParallelPlugin,
        PartialState,
    )
    from transformers import GPT2Config, GPT2LMHeadModel

    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    accelerator = Accelerator(cpu=True)
    # Accelerate turns FSDP on only for accelerators, though the rest of it runs on CPU.
    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    torch.manual_seed(resume)
    config = GPT2Config.from_pretrained(path, n_layer=2, n_embd=24, n_head=2)  # for speed
    model = GPT2LMHeadModel(config).eval()
    model, optimizer = accelerator.prepare(model, SPEC(model.parameters()))
    assert patch(optimizer) is optimizer
    start = train(model, optimizer, range(0 if resume else 2))
    (accelerator.load_state if resume else accelerator.save_state)(str(folder))
    return start, train(model, optimizer, range(2, 3))


@pytest.mark.parametrize(("run", "resume_on"), [(in_a_plain_loop, 3), (through_accelerate, 2)])
def test_it_resumes(tmp_path, folder_of_model, run, resume_on):
    start, expected = run_ranks(2, run, folder_of_model, tmp_path, False)
    _, resumed = run_ranks(resume_on, run, folder_of_model, tmp_path, True)
    assert start != expected
    assert update_error(start, expected, resumed) <= (0 if resume_on == 2 else 0.02)
