"""Sharded models against ordinary checkpoints, on real ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

from tensor_registry import diff, load

from .architectures import logits, tiny
from .test_dtensor import mesh_of
from .test_sync_ranks import fsdp_over_tensor_parallel, full, layers

pytestmark = pytest.mark.slow


def fsdp_transformers(rank, name, folder):
    source, model = tiny(name, 1), tiny(name, 2)
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = fully_shard(checkpoint_wrapper(layer), mesh=mesh_of((3,)))
    fully_shard(model, mesh=mesh_of((3,)))
    assert diff(model, folder)
    load(model, folder, strict=True)
    assert torch.equal(logits(model), logits(source))
    assert diff(model, folder) == {}
    if rank == 1:
        model.model.layers[1].self_attn.q_proj.weight.to_local().data.view(torch.int32)[0, 0] ^= 1
    ((key, row),) = diff(model, folder).items()
    assert (key, row.changed, row.elements) == ("model.layers.1.self_attn.q_proj.weight", 1, 1024)


@pytest.mark.parametrize("name", ["tied_llama", "qwen3_moe"])
def test_fsdp_against_save_pretrained(ranks, name, tmp_path):
    tiny(name, 1).save_pretrained(tmp_path)
    ranks.run(3, fsdp_transformers, name, tmp_path)


def save_and_reshard(rank, folder):
    model = fully_shard(layers(0), mesh=mesh_of((4,)))
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder / "dcp")
    other, expected = fsdp_over_tensor_parallel(1), layers(0).state_dict()
    for path in folder / "dcp", folder / "whole.safetensors":
        found = diff(other, path)
        gap = (full(other)["1.weight"].double() - expected["1.weight"]).flatten()
        row = found["1.weight"]
        assert (row.changed, row.largest) == (gap.count_nonzero(), gap.abs().max())
        load(other, path)
        assert all(torch.equal(t, expected[name]) for name, t in full(other).items())
        assert diff(other, path) == {}
        if rank == 3:  # this bias is replicated over the ranks of tensor parallelism
            other[1].bias.to_local().data[0] += 1
        assert diff(other, path)["1.bias"].changed == 1
        for parameter in other.parameters():
            parameter.to_local().data.add_(1)
    dist.barrier()


def test_dcp_at_another_world_size(ranks, tmp_path):
    save_file(layers(0).state_dict(), tmp_path / "whole.safetensors")
    ranks.run(4, save_and_reshard, tmp_path)
    assert diff(layers(0), tmp_path / "dcp") == {}
