"""The patched step on one GPU, beside the unpatched, with 100 M bfloat16 parameters.

The patched optimizer has FSDP2's DTensors. The unpatched one has plain tensors, which all can take.
"""

import time
from statistics import median

import torch
import torch.distributed as dist

from torch_optim_patch._trial.optimizers import OptimizerSpec
from torch_optim_patch._trial.training import FixedGradientModel, Trial

SHAPES = [(2048, 2048), (2048,)] * 24
OPTIMIZERS = {
    "AdamW": "torch.optim:AdamW",
    "flashoptim": "flashoptim:FlashAdamW",
    "torchao 8-bit": "torchao.optim:AdamW8bit",
    "bitsandbytes": "bitsandbytes.optim:AdamW8bit",
}


def milliseconds(optimizer, device, steps):
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        optimizer.step()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / steps * 1e3


def main(device, shapes=SHAPES, steps=10):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    print(f"{'ms a step':16}{'patched':>10}{'unpatched':>11}")
    for label, name in OPTIMIZERS.items():
        trial = Trial(OptimizerSpec(name, device=device), shapes, torch.bfloat16, device)
        sharded, patched = trial.build(seed=0)
        plain = FixedGradientModel(shapes, torch.bfloat16, 0).to(device)
        unpatched = OptimizerSpec(name, patched=False, device=device)(list(plain.parameters()))
        for model in sharded, plain:
            model(0).backward()
        samples = [
            [milliseconds(optimizer, device, steps) for optimizer in (patched, unpatched)]
            for _ in range(8)
        ]
        ours, theirs = map(median, zip(*samples[1:], strict=True))  # the first compiles
        print(f"{label:16}{ours:10.2f}{theirs:11.2f}{ours / theirs:7.2f}x the time")
    dist.destroy_process_group()


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(0)
        print(torch.cuda.get_device_name())
        main("cuda")
    else:
        print("There is no GPU, so nothing was measured.")
