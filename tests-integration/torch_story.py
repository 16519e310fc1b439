"""The processes of the torch story: `torch_story.py ROLE DEVICE MODEL FOLDER`.

They leave what they see in the folder, for `test_torch_story.py` to judge.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from pytorch_optimizer import SOAP
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import step_timer
import tensor_registry
import torch_optim_patch
from tensor_registry._checksum import gpu
from toolkit_testing import simulated_gpu
from toolkit_testing.trainers import allow_fsdp_on_the_cpu

SAVE_AT, HANG_AT, STOP_AT = 3, 4, 5
RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
# Every example is the same, so that the gradients do not depend on the world size.
IDS = torch.randint(50_000, (16,), generator=torch.Generator().manual_seed(0))
NO_DROPOUT = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)


class Publish(TrainerCallback):
    """Publishes each step's weights, and reports the last of the job."""

    def __init__(self, role, pretrained, folder):
        self.role, self.pretrained, self.folder = role, pretrained, folder
        self.samples, self.addresses = {}, [None] * WORLD_SIZE

    def on_train_begin(self, args, state, control, model, **_):
        self.publisher = tensor_registry.Publisher(model, dtype=torch.bfloat16)
        dist.all_gather_object(self.addresses, self.publisher.address)

    def on_step_end(self, args, state, control, model, **_):
        step = state.global_step
        self.publisher.publish(step)
        weight = model.transformer.h[-1].attn.c_proj.weight
        self.samples[step] = weight.full_tensor().flatten()[::499].tolist()
        control.should_save = step == SAVE_AT
        if step == (HANG_AT if self.role == "train" else STOP_AT):
            self.report(model, step)
            if RANK == WORLD_SIZE - 1:
                sys.stdin.read()  # the hang

    def report(self, model, step):
        """The oracle for the replica is a plain gather and cast."""
        weights = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
        if RANK == 0:
            gathered = empty_replica(self.pretrained, model.device)
            gathered.load_state_dict(weights)
            seen = {"addresses": self.addresses, "samples": self.samples, "version": step}
            tell(self.folder / self.role, logits=logits(gathered), **seen)


def train(role, device, pretrained, folder):
    """Fine-tune two matrices. The first job hangs after its checkpoint, and the second resumes."""
    torch_optim_patch.enable(gather="owner")
    step_timer.auto(folder / f"{role}-logs", hang_after=2)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(
        backend, f"file://{folder}/{role}-store", rank=RANK, world_size=WORLD_SIZE
    )
    if device == "cpu":
        allow_fsdp_on_the_cpu()

    model = GPT2LMHeadModel.from_pretrained(pretrained, **NO_DROPOUT).requires_grad_(False)
    for block in model.transformer.h[-2:]:
        block.attn.c_proj.weight.requires_grad_()
    arguments = TrainingArguments(
        str(folder),
        use_cpu=device == "cpu",
        ddp_backend=backend,
        fsdp=True,
        fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
        max_steps=STOP_AT,
        per_device_train_batch_size=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": IDS, "labels": IDS}] * 32,
        callbacks=[Publish(role, pretrained, folder)],
        optimizer_cls_and_kwargs=(SOAP, {"lr": 1e-3}),
    ).train(f"{folder}/checkpoint-{SAVE_AT}" if role == "resume" else None)


def replica(device, pretrained, folder):
    """Follow each job whose addresses come as a line of standard input."""
    model = empty_replica(pretrained, device)
    for line in sys.stdin:
        before = logits(model)
        transfer = tensor_registry.Subscriber(json.loads(line)).update(model)
        path = folder / f"replica-{transfer.version}"
        tell(path, before=before, logits=logits(model), bytes=transfer.bytes)


def empty_replica(pretrained, device):
    with torch.device("meta"):
        model = GPT2LMHeadModel(GPT2Config.from_pretrained(pretrained))
    model.to(torch.bfloat16).to_empty(device=device).tie_weights()
    for parameter in model.requires_grad_(False).parameters():
        parameter.zero_()
    return model.eval()


@torch.no_grad()
def logits(model):
    return tensor_registry.digest(model(IDS[None, :4].to(model.device)).logits)


def tell(path, **facts):
    path.with_suffix(".partial").write_text(json.dumps(facts))
    path.with_suffix(".partial").rename(path)


if __name__ == "__main__":
    role, device, pretrained, folder = sys.argv[1:]
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(RANK)
    if simulated_gpu.is_enabled():  # Triton's interpreter is too slow to digest a whole model.
        gpu._messages = gpu._staged
    if role == "replica":
        replica(device, pretrained, Path(folder))
    else:
        train(role, device, pretrained, Path(folder))
