"""An FSDP2 trainer on one rank, and a bfloat16 replica."""

from collections import OrderedDict

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

__all__ = ["batches", "model", "optimizer", "replica"]


def build():
    return torch.nn.Sequential(OrderedDict(up=torch.nn.Linear(4, 8), router=torch.nn.Linear(8, 2)))


dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model, replica = fully_shard(build()), build().bfloat16()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
batches = torch.ones(3, 2, 4)


def check(names):
    expected = {name: t.full_tensor().bfloat16() for name, t in model.state_dict().items()}
    assert all(torch.equal(t, expected[name]) for name, t in replica.state_dict().items())

    class Worker(names["WeightSync"]):
        def reload_weights(self, weights_iterator):
            self.loaded = dict(weights_iterator)

    worker = Worker()
    assert worker.sync_weights(names["addresses"], 2) == 2
    assert all(torch.equal(t, worker.loaded[name]) for name, t in expected.items())
    names["publisher"].close()
