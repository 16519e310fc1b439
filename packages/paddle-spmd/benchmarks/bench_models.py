"""A 6.7B Llama's training graph, beside Paddle's own propagation. Each size has its own process."""

import os
import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import paddle_spmd as ps

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests' model and oracle
os.environ.setdefault("GLOG_minloglevel", "2")
warnings.filterwarnings("ignore", "No ccache found|Tensor do not have|When training")

MESH = ps.Mesh(dp=2, mp=4)


def timed(function, repeats=1):
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return result, median(seconds)


def workload(layers):
    from paddle.static import InputSpec
    from tests.models import LLAMA_7B, MEGATRON, Llama

    factory = partial(Llama, **LLAMA_7B | {"layers": layers})
    return factory, [InputSpec([8, 1024], "int64", "ids")], {"ids": ("dp", None)} | MEGATRON


def ours(layers):
    import paddle

    factory, specs, shardings = workload(layers)
    with paddle.LazyGuard():
        model = factory()
    graph, tracing = timed(lambda: ps.trace(model, specs, training=True))
    plan, propagating = timed(lambda: ps.propagate(graph, MESH, shardings), 5)
    best, searching = timed(lambda: ps.search(graph, MESH, plan.memory_bytes), 3)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return len(graph.ops), tracing, propagating, searching, peak, best.seconds / plan.seconds


def paddles(layers):
    """Paddle asks its rules while it builds the program, and then runs its passes."""
    from tests.partition_pass import partition

    factory, specs, shardings = workload(layers)
    program = partition(factory, specs, dict(MESH), shardings, training=True, fold=False)
    return program.seconds, program.pass_seconds


def agreement(seeds):
    """Of the tests' small models, with the random shardings that have no static hazard."""
    from tests.test_against_paddle import inserted, predicted

    from tests import zoo

    same = total = 0
    for name, training, seed in product(zoo.MODELS, (False, True), seeds):
        (factory, spec), graph = zoo.MODELS[name], zoo.graph_of(name, training)
        mesh = ps.Mesh(mp=2) if seed % 2 else ps.Mesh(dp=2, mp=2)
        shardings = zoo.random_shardings(graph, mesh, seed)
        plan = ps.propagate(graph, mesh, shardings, cluster="h100")
        if not any("static" in hazard.modes for hazard in ps.check(plan)):
            total += 1
            with suppress(RuntimeError, ValueError):  # then Paddle did not agree
                same += predicted(plan) == inserted(factory, [spec], mesh, shardings, training)
    return same, total


def alone(function, argument):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, argument).result()


def main():
    print("layers     ops  trace, s  propagate, s  search, s  peak MB  plan's time / Megatron's")
    rows = {layers: alone(ours, layers) for layers in (32, 320)}
    for layers, row in rows.items():
        print("{:6} {:7,} {:9.2f} {:13.3f} {:10.2f} {:8.0f} {:9.3f}".format(layers, *row))
    growth = [large / small for small, large in zip(*rows.values(), strict=True)]
    print("{:>6} {:7.1f} {:9.1f} {:13.1f} {:10.1f} {:8.1f}".format("ratio", *growth))
    whole, passes = alone(paddles, 32)
    print(
        f"\nPaddle's propagation on 32 layers: {whole:.2f} s, {whole / rows[32][2]:.0f} times "
        f"ours. Its passes alone: {passes:.2f} s, {passes / rows[32][2]:.0f} times."
    )
    same, total = alone(agreement, range(1000, 1040))
    print(f"The collectives equal those of its partition pass in {same} of {total} random plans.")


if __name__ == "__main__":
    main()
