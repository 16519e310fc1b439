"""Pretrained models, with the source and the target built in separate processes."""

from functools import lru_cache

import pytest
import torch
import torch.distributed as dist

from tensor_registry import broadcast, diff, load, pull, save, scan, serve

from .places import Box

pytestmark = [pytest.mark.hub, pytest.mark.slow]

IDS = torch.tensor([[13959, 1566, 12, 2968, 10, 8774, 1]])
IMAGE = torch.linspace(-1, 1, 3 * 64 * 64).view(1, 3, 64, 64)

# The transformers keep two of their identical blocks, since more would add only bytes.
MODELS = {
    "openai-community/gpt2": ("GPT2LMHeadModel", {"n_layer": 2}, {"input_ids": IDS}),
    "google-t5/t5-small": (
        "T5ForConditionalGeneration",
        {"num_layers": 2, "num_decoder_layers": 2},
        {"input_ids": IDS, "decoder_input_ids": IDS},
    ),
    "microsoft/resnet-50": ("ResNetForImageClassification", {}, {"pixel_values": IMAGE}),
}


@lru_cache(maxsize=1)
def prepare_for_serving(name, int8, seed):
    """Return a model with state hidden in a hook, that state, and the source's logits."""
    import transformers

    class_name, overrides, inputs = MODELS[name]
    model = getattr(transformers, class_name).from_pretrained(name, **overrides).eval()
    if int8:
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model, Int8WeightOnlyConfig())
    assert any(path.endswith((".qdata", ".int_data")) for path in scan(model)) == int8
    torch.manual_seed(seed)
    steering = Box(offset=torch.randn(()), strength=torch.rand(()).item())

    def steer(module, args, output):
        output.logits += steering.strength * steering.offset

    model.register_forward_hook(steer)
    return model, steering, model(**inputs).logits if seed == 0 else None


def from_rank_0(value):
    shared = [value]
    dist.broadcast_object_list(shared)
    return shared[0]


@torch.no_grad()
def replicate(rank, name, int8, transport, path):
    model, steering, logits = prepare_for_serving(name, int8, rank)
    if rank == 1:
        steering.strength = 0.0
        for tensor in scan(model).values():
            tensor.data.zero_()
    if transport == "broadcast":
        broadcast(model)
    elif transport == "file":
        if rank == 0:
            save(model, path)
        dist.barrier()
        if rank == 1:
            load(model, path)
            assert {row.kind for row in diff(model, path).values()} <= {"scalar"}
            path.unlink()
    else:
        with serve(model) as server:
            address = from_rank_0(server.address)
            if rank == 1:
                pull(model, address, transport=transport)
            dist.barrier()
    expected = from_rank_0(logits)
    if rank == 1:
        assert torch.equal(model(**MODELS[name][2]).logits, expected)


@pytest.mark.parametrize("transport", ["tcp", "nixl", "file", "broadcast"])
@pytest.mark.parametrize("int8", [False, True], ids=["plain", "torchao"])
@pytest.mark.parametrize("name", MODELS)
def test_the_replica_gives_the_same_logits(ranks, name, int8, transport, tmp_path):
    ranks.run(2, replicate, name, int8, transport, tmp_path / "model.safetensors")
