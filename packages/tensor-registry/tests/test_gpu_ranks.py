"""`broadcast` and the digests of DTensors, over the device's own backend."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from tensor_registry import broadcast, digest

from .ranks import on_ranks


def weights(seed):
    return torch.randn(1501, 1200, generator=torch.Generator().manual_seed(seed))


def broadcast_and_digest(rank, device):
    large = weights(rank).to(device)
    model = [large, large[:7, :5].T.bfloat16(), torch.tensor(rank)]
    broadcast(model)
    assert torch.equal(model[0].cpu(), weights(0))
    assert torch.equal(model[1].cpu(), weights(0)[:7, :5].T.bfloat16())
    assert model[2] == 0
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for dim in 0, 1:
        assert digest(distribute_tensor(large, mesh, [Shard(dim)])) == digest(weights(0))


@pytest.mark.parametrize(
    ("device", "world_size"),
    [
        pytest.param("cpu", 2, marks=pytest.mark.slow),
        *(pytest.param("cuda", n, marks=pytest.mark.gpus(n)) for n in (1, 2)),
    ],
)
def test_on_ranks(device, world_size):
    on_ranks(world_size, broadcast_and_digest, device, device=device)
