"""Chooses a layout for Llama 70B, explains and searches an encoder, and finds a hazard."""

import os
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from rich.console import RenderableType

from paddle_spmd._cli import shell, units
from paddle_spmd._planning.check import check
from paddle_spmd._planning.propagate import propagate
from paddle_spmd._planning.search import search
from paddle_spmd._private import import_paddle
from paddle_spmd._sharding import Mesh, Spec
from paddle_spmd._trace import trace
from paddle_spmd._tuning.model_spec import ModelSpec
from paddle_spmd._tuning.tune import tune

LAYERS, WIDTH, HEADS, BATCH, LENGTH = 2, 1024, 16, 8, 512

MEGATRON: dict[str, Spec] = {
    "src": ("dp", None, None),
    "*.[qkv]_proj.weight": (None, "mp"),
    "*.out_proj.weight": ("mp", None),
    "*.linear1.weight": (None, "mp"),
    "*.linear2.weight": ("mp", None),
}
PLANS = {
    "Megatron's sharding": MEGATRON,
    "The same, with linear2 sharded by column": MEGATRON | {"*.linear2.weight": (None, "mp")},
}
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_hidden_layers": 80,
    "vocab_size": 128256,
}


def run(announce: Callable[[str], None]) -> dict[str, Any]:
    announce("Choosing a layout for Llama 70B")
    llama = ModelSpec.from_config(LLAMA_70B)
    tuned = tune(llama, devices=512, cluster="h100", global_batch=1024, seq_len=4096)[0]

    announce("Tracing the encoder")
    os.environ.setdefault("GLOG_minloglevel", "2")  # Paddle's tracer warns about its own calls
    paddle = import_paddle()
    with paddle.LazyGuard():
        layer = paddle.nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH)
        encoder = paddle.nn.TransformerEncoder(layer, LAYERS)
    graph = trace(encoder, [paddle.static.InputSpec([BATCH, LENGTH, WIDTH], "float32", "src")])
    mesh = Mesh(dp=2, mp=4)
    plans = {name: propagate(graph, mesh, shardings) for name, shardings in PLANS.items()}
    announce("Searching")
    best = search(graph, mesh, min(plan.memory_bytes for plan in plans.values()))

    class Norm(paddle.nn.Layer):  # type: ignore[name-defined, misc]
        def forward(self, x: Any) -> Any:
            return paddle.linalg.norm(x, 2, axis=0)

    norm = trace(Norm(), [paddle.static.InputSpec([2], "float32", "x")])
    return {
        "tuned": {
            "layout": str(tuned.layout),
            "seconds": tuned.seconds,
            "memory_bytes": tuned.memory_bytes,
            "mfu": tuned.mfu,
        },
        "layers": LAYERS,
        "ops": len(graph.ops),
        "mesh": dict(mesh),
        "plans": {
            name: {
                "collectives": list(map(asdict, plan.collectives)),
                "unknown_ops": plan.unknown_ops,
                "seconds": plan.seconds,
                "memory_bytes": plan.memory_bytes,
            }
            for name, plan in plans.items()
        },
        "best": {"seconds": best.seconds, "memory_bytes": best.memory_bytes},
        "hazards": list(map(str, check(propagate(norm, mesh, {"x": ("dp",)})))),
    }


def render(result: dict[str, Any]) -> Iterator[RenderableType]:
    tuned = result["tuned"]
    yield (
        f"Llama 70B on 512 H100s, for 1,024 sequences of 4,096 tokens: tune chooses "
        f"{tuned['layout']}.\nA step takes {_costs(tuned)}, at an MFU of {tuned['mfu']:.0%}.\n"
    )
    yield (
        f"A TransformerEncoder of {result['layers']} layers, traced to {result['ops']} ops, "
        f"on {Mesh(**result['mesh'])}.\n"
    )
    for name, plan in result["plans"].items():
        rows = plan["collectives"]
        yield shell.table(
            f"{name}: {_costs(plan)}",
            ["layer", "collective", "axis", ">MiB a rank"],
            ([c["layer"], c["kind"], c["axis"], f"{c['bytes'] / 2**20:g}"] for c in rows),
        )
        for reason in dict.fromkeys(row["reason"] for row in rows):
            yield f"  because {reason}"
        yield ""
    yield f"The best plan that search finds in the same memory: {_costs(result['best'])}.\n"
    yield "What check says of the norm of a sharded vector:"
    yield from (f"  {hazard}" for hazard in result["hazards"])


def _costs(plan: dict[str, Any]) -> str:
    return f"{units.seconds(plan['seconds'])}, {units.size(plan['memory_bytes'])} a device"
