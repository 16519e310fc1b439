"""`digest`, `scan` and `copy`, each beside its nearest peer, on one thread."""

import time
from statistics import median

import torch
from awscrt.checksums import crc64nvme
from torch import nn

from tensor_registry import copy, digest, scan


def compare(task, ours, peer_name, peer):
    seconds = {ours: [], peer: []}
    for _ in range(11):
        for function, samples in seconds.items():
            start = time.perf_counter()
            function()
            samples.append(time.perf_counter() - start)
    mine, theirs = (median(samples) * 1e3 for samples in seconds.values())
    print(
        f"{task:26}{mine:9.2f} ms  {peer_name:16}{theirs:9.2f} ms  {mine / theirs:5.2f}x the time"
    )


def encoder(width, layers):
    return nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 4 * width) for _ in range(layers)))


def main():
    torch.set_num_threads(1)
    tensor = torch.randn(64 << 20)
    data = tensor.numpy()
    compare("digest, 256 MiB", lambda: digest(tensor), "bare CRC", lambda: crc64nvme(data))

    deep = encoder(8, 100)
    compare("scan, 1,200 tensors", lambda: scan(deep), "state_dict", deep.state_dict)

    source, target = encoder(768, 10), encoder(768, 10)
    compare(
        "verified copy, 284 MB",
        lambda: copy(source, target),
        "load_state_dict",
        lambda: target.load_state_dict(source.state_dict()),
    )


if __name__ == "__main__":
    main()
