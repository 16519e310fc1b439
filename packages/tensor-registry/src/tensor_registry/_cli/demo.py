"""The `demo` command: keeps a replica in step with a trainer, and copies hidden state into one."""

import logging
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from rich.console import RenderableType
from torch import nn

from tensor_registry._cli import shell
from tensor_registry._copy import copy
from tensor_registry._registry import scan
from tensor_registry._sync.publisher import Publisher
from tensor_registry._sync.subscriber import Subscriber

VOCABULARY, WIDTH, HEADS, LENGTH = 512, 128, 4, 32


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.calibration = SimpleNamespace(smoothing=torch.rand(WIDTH) + 0.5)

    def forward(self, x: torch.Tensor) -> Any:
        qkv = self.qkv(self.norm(x) * self.calibration.smoothing)
        q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """Keeps state where serving code does: on a config, in a dict, in a hook, and as a float."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.positions = {LENGTH: torch.randn(LENGTH, WIDTH)}
        self.logit_scale = torch.rand(()).item() + 0.5
        steering = torch.randn(WIDTH)
        self.blocks.register_forward_hook(lambda module, args, output: output + steering)

    def forward(self, ids: torch.Tensor) -> Any:
        x = self.embedding(ids) + self.positions[ids.shape[1]]
        return self.head(self.blocks(x)) * self.logit_scale


def build(seed: int, int8: bool) -> nn.Module:
    torch.manual_seed(seed)
    model = Transformer().eval()
    if int8:
        logging.disable(logging.WARNING)  # torchao logs notices that do not concern the demo
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model, Int8WeightOnlyConfig())
        logging.disable(logging.NOTSET)
    return model


def run(announce: Callable[[str], None]) -> dict[str, Any]:
    announce("Training, and updating a replica")
    return {"updates": list(_updates())} | _copies(announce)


def _updates() -> Iterator[dict[str, Any]]:
    trainer, replica = build(1, int8=False), build(2, int8=False).bfloat16()
    optimizer = torch.optim.AdamW(trainer.parameters(), lr=1e-6)
    ids = torch.randint(VOCABULARY, (2, LENGTH + 1))

    def update(event: str) -> dict[str, Any]:
        transfer = subscriber.update(replica)
        pairs = zip(trainer.parameters(), replica.parameters(), strict=True)
        return {
            "event": event,
            "version": transfer.version,
            "bytes": transfer.bytes,
            "share": transfer.bytes / sum(tensor.nbytes for tensor in replica.parameters()),
            "equal": all(torch.equal(theirs.bfloat16(), ours) for theirs, ours in pairs),
        }

    with Publisher(trainer, dtype=torch.bfloat16) as publisher:
        subscriber = Subscriber(publisher.address)
        publisher.publish(0)
        yield update("a new replica")
        logits = trainer(ids[:, :-1])
        nn.functional.cross_entropy(logits.transpose(1, 2), ids[:, 1:]).backward()
        optimizer.step()
        publisher.publish(1)
        yield update("one AdamW step")
        yield update("nothing new")
        replica.get_parameter("head.bias").data.view(torch.int16)[0] ^= 1
        yield update("a bit flips in the replica")


@torch.no_grad()
def _copies(announce: Callable[[str], None]) -> dict[str, Any]:
    int8 = find_spec("torchao") is not None
    announce("Building the source")
    source = build(1, int8)
    ids = torch.randint(VOCABULARY, (2, LENGTH))
    found, logits = scan(source), source(ids)
    wanted = found.digests() | found.floats
    methods: dict[str, Callable[[nn.Module], object]] = {
        "load_state_dict": lambda replica: replica.load_state_dict(source.state_dict()),
        "tensor_registry.copy": lambda replica: copy(source, replica),
    }
    results = {}
    for name, transfer in methods.items():
        announce(f"Copying by {name}")
        replica = build(2, int8)
        transfer(replica)
        after = scan(replica)
        got = after.digests() | after.floats
        results[name] = {
            "stale": [path for path in wanted if got[path] != wanted[path]],
            "largest_logit_difference": (replica(ids) - logits).abs().max().item(),
        }
    return {"int8": int8, "tensors": len(found), "floats": len(found.floats), "methods": results}


def render(result: dict[str, Any]) -> Iterator[RenderableType]:
    yield shell.table(
        "A float32 trainer updates a bfloat16 replica",
        ["after", ">version", ">bytes moved", "same bits"],
        (
            [row["event"], row["version"], f"{row['share']:.1%}", "yes" if row["equal"] else "no"]
            for row in result["updates"]
        ),
    )
    weights = "torchao int8" if result["int8"] else "float32"
    yield shell.table(
        f"A transformer with {weights} weights, copied into one with another seed",
        ["method", ">stale", ">largest logit difference"],
        (
            [name, len(row["stale"]), f"{row['largest_logit_difference']:.3g}"]
            for name, row in result["methods"].items()
        ),
    )
    yield f"Compared {result['tensors']} tensors by digest and {result['floats']} floats by value."
    for name, row in result["methods"].items():
        if row["stale"]:
            yield "\n  ".join([f"Left stale by {name}:", *row["stale"]])
    if not result["int8"]:
        yield "Install torchao to see the same with int8 weights."
