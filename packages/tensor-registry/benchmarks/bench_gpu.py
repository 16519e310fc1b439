"""Digests on a GPU, beside its memory's bandwidth and beside a digest through the host."""

import time
from functools import partial
from statistics import median
from unittest.mock import patch

import torch

from tensor_registry import digest, scan
from tensor_registry._checksum import gpu


def gigabytes_per_second(work, size, device):
    samples = []
    for _ in range(12):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        samples.append(time.perf_counter() - start)
    return size / median(samples[1:]) / 1e9  # the first compiles the kernel


def compare(task, tensors, device):
    rate = partial(
        gigabytes_per_second, size=sum(tensor.nbytes for tensor in tensors), device=device
    )
    work = scan(tensors).digests if len(tensors) > 1 else partial(digest, *tensors)
    ours, reading = rate(work), rate(lambda: [tensor.sum() for tensor in tensors])
    with patch.object(gpu, "kernel_for", lambda _: None):
        staged = rate(work)
    print(f"{task:24}{ours:9.1f}{reading:9.1f}{staged:9.1f}{ours / reading:14.0%}")


def main(device, mebibytes=(16, 256, 4096)):
    def values(size):
        return torch.randn(size << 8, 1024, device=device)

    print(f"{'GB/s':24}{'digest':>9}{'sum':>9}{'staged':>9}{'digest / sum':>14}")
    for size in mebibytes:
        compare(f"{size} MiB", [values(size)], device)
    small, middle, _ = mebibytes
    compare(f"{middle} MiB, transposed", [values(middle).T], device)
    compare(f"100 x {small} MiB", [values(small) for _ in range(100)], device)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("There is no GPU, so nothing was measured.")
    elif gpu.kernel_for(torch.device("cuda", 0)):
        print(torch.cuda.get_device_name())
        main("cuda")
    else:
        raise SystemExit("The kernel failed its check, so nothing was measured.")
