"""The processes of the torch story: `torch_story.py ROLE DEVICE MODEL FOLDER`.

They leave what they see in the folder, for `test_torch_story.py` to judge.
"""

import itertools
import json
import os
import sys
from pathlib import Path

import bitsandbytes
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from story_clock import StoryClock
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

import tensor_registry
import torch_optim_patch

STEPS_BEFORE = 2
STEP_SECONDS, CHECKPOINT_SECONDS = 2, 60
RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def train(device, pretrained, folder):
    """Save after two steps, and go on until killed."""
    clock = StoryClock()
    import step_timer

    step_timer.auto(folder / "logs")
    model, optimizer = shard(GPT2LMHeadModel.from_pretrained(pretrained), device, folder / "train")
    for step in itertools.count():
        if step == STEPS_BEFORE:
            disk = SlowDisk(folder / "checkpoint", clock)
            dcp.save(state_of(model, optimizer), storage_writer=disk)
            tell(folder / "saved", digests=digests(model), weights=sample(model))
        take_step(model, optimizer, step)
        clock.sleep(STEP_SECONDS)
        if step == STEPS_BEFORE:
            tell(folder / "uninterrupted", weights=sample(model))


def resume(device, pretrained, folder):
    """Load into random weights, take one step, and serve the result until standard input ends."""
    model, optimizer = shard(untrained(pretrained), device, folder / "resume")
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder / "checkpoint")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    loaded = digests(model)
    take_step(model, optimizer, STEPS_BEFORE)
    served = untrained(pretrained).to(device)
    served.load_state_dict({name: t.full_tensor() for name, t in model.state_dict().items()})
    with tensor_registry.serve(served) as server:
        seen = {"digests": loaded, "weights": sample(model), "logits": logits(model)}
        tell(folder / "resumed", address=server.address, **seen)
        sys.stdin.read()


def replica(device, pretrained, folder):
    """Pull from the address on standard input."""
    model = untrained(pretrained).to(device)
    cold = logits(model)
    tensor_registry.pull(model, input())
    tell(folder / "replica", cold=cold, warm=logits(model))


class SlowDisk(dcp.FileSystemWriter):
    """Makes the checkpoint worth a finding, however fast this machine's disk is."""

    def __init__(self, path, clock):
        super().__init__(path, sync_files=False)
        self._clock = clock

    def finish(self, *args, **kwargs):
        self._clock.sleep(CHECKPOINT_SECONDS)
        super().finish(*args, **kwargs)


def untrained(pretrained):
    return GPT2LMHeadModel(GPT2Config.from_pretrained(pretrained)).eval()


def shard(model, device, store):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=RANK, world_size=WORLD_SIZE)
    mesh = init_device_mesh(device, (WORLD_SIZE,))
    model.requires_grad_(False).transformer.h[-1].requires_grad_()  # a short story tunes one block
    for module in *model.transformer.h, model:
        fully_shard(module, mesh=mesh)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0  # so that two runs can agree
    optimizer = bitsandbytes.optim.AdamW8bit(model.train().parameters(), lr=1e-4)
    return model, torch_optim_patch.patch(optimizer)


def state_of(model, optimizer):
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


def tokens(model, seed):
    """The same on every rank, so that the gradients do not depend on the world size."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(model.config.vocab_size, (1, 16), generator=generator).to(model.device)


def take_step(model, optimizer, step):
    ids = tokens(model, step)
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def digests(model):
    return {name: tensor_registry.digest(tensor) for name, tensor in model.named_parameters()}


def sample(model):
    return model.transformer.h[-1].mlp.c_fc.weight.full_tensor().flatten()[::499].tolist()


@torch.no_grad()
def logits(model):
    return tensor_registry.digest(model.eval()(tokens(model, 99)).logits)


def tell(path, **facts):
    if RANK == 0:
        path.with_suffix(".partial").write_text(json.dumps(facts))
        path.with_suffix(".partial").rename(path)


if __name__ == "__main__":
    role, device, pretrained, folder = sys.argv[1:]
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(RANK)
    {"train": train, "resume": resume, "replica": replica}[role](device, pretrained, Path(folder))
