"""Explains two sets of shardings of an encoder, searches for the best, and finds a hazard."""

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


def run(announce: Callable[[str], None]) -> dict[str, Any]:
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
