"""Weight sync from two float32 FSDP2 ranks to a bfloat16 replica, in three processes.

The peer casts each shard, gathers it and broadcasts it over gloo, unverified. An argument sets the
number of layers, of 14 MB each in bfloat16.
"""

import sys
import tempfile
import time
from collections import defaultdict
from statistics import median

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import tensor_registry as tr

ROUNDS, WARM_UP = 7, 2
PEER, CAST = "gather and broadcast", "plain cast of the shards"
REUSED = "cast into reused memory"


def seconds_for(work):
    """The time until every rank is done."""
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - start


@torch.no_grad()
def run(rank, folder, layers):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    mesh, to_replica = DeviceMesh("cpu", [0, 1]), dist.new_group([0, 2])
    model = nn.Sequential(*(nn.TransformerEncoderLayer(768, 4, 3072) for _ in range(layers)))
    is_trainer, addresses = rank < 2, [None] * 3
    model = fully_shard(model, mesh=mesh) if is_trainer else model.bfloat16()
    shards = [p.to_local() for p in model.parameters()] if is_trainer else []
    buffers = [shard.bfloat16() for shard in shards]
    publisher = tr.Publisher(model, dtype=torch.bfloat16) if is_trainer else None
    dist.all_gather_object(addresses, publisher and publisher.address)
    subscribers = {name: tr.Subscriber(addresses[:2], transport=name) for name in ("tcp", "nixl")}
    samples, sizes, versions = defaultdict(list), {}, iter(range(10**6))

    def gather_and_broadcast():
        for parameter in model.parameters():
            values = parameter.bfloat16().full_tensor() if is_trainer else parameter
            if rank != 1:
                dist.broadcast(values, 0, to_replica)

    def sync(task, transport="tcp", *, is_new=True):
        version = next(versions) if is_new else None
        if is_trainer and is_new:
            publisher.publish(version)
        elif not is_trainer:
            sizes[task] = subscribers[transport].update(model, version=version).bytes

    def measure(task, work):
        samples[task].append(seconds_for(work))

    def train(every):
        for shard in shards:
            shard.view(-1)[::every].neg_()

    for _ in range(WARM_UP + ROUNDS):
        measure(PEER, gather_and_broadcast)
        train(1)
        measure("all changed, NIXL", lambda: sync("all changed, NIXL", "nixl"))
        train(1)
        measure("all changed", lambda: sync("all changed"))
        train(100)
        measure("1% changed", lambda: sync("1% changed"))
        measure("nothing new", lambda: sync("nothing new", is_new=False))
        measure(CAST, lambda: [shard.bfloat16() for shard in shards])
        measure(REUSED, lambda: list(map(torch.Tensor.copy_, buffers, shards)))
        version = next(versions)
        measure("publish", lambda: is_trainer and publisher.publish(version))  # noqa: B023
    if rank == 0:
        print(f"Snapshots kept: {len(publisher.versions)}", flush=True)
    dist.barrier()
    if not is_trainer:
        report(samples, sizes, sum(parameter.nbytes for parameter in model.parameters()))
    dist.destroy_process_group()


def report(samples, sizes, total):
    print(f"{total / 1e6:.0f} MB in bfloat16. Each update includes its publish.")
    times = {task: seconds[WARM_UP:] for task, seconds in samples.items()}
    for task, seconds in times.items():
        line = f"{task:26}{median(seconds) * 1e3:7.1f} ms"
        line += f" ({min(seconds) * 1e3:.0f} to {max(seconds) * 1e3:.0f})"
        if task in sizes:
            line += f"  {median(times[PEER]) / median(seconds):.2f}x the peer's speed"
            line += f", {sizes[task] / total:.2%} of the bytes"
        elif task == "publish":
            line += f"  {median(seconds) / median(times[CAST]):.2f}x the cast's time"
            line += f", {median(seconds) / median(times[REUSED]):.2f}x with reused memory"
        print(line)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (folder, int(sys.argv[1]) if sys.argv[1:] else 10), 3)
