"""Small models by name, their traced graphs, and random shardings of them."""

import random
from functools import cache

import numpy as np
import paddle
from paddle import nn
from paddle.static import InputSpec

import paddle_spmd as ps
from tests.models import LLAMA_7B, Llama, MixtureOfExperts

# Slow devices on a fast link, so that even small tensors are worth sharding.
SLOW_DEVICES = ps.Cluster(flops=1e6, memory_bandwidth=1e6, link=ps.Link(4e6, 1e-6))
SLOW_CPUS = ps.Cluster(flops=1e6, memory_bandwidth=1e6, link=ps.Link(4e6, 1e-6), device="cpu")


def mlp():
    return nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 6), nn.LayerNorm(6), nn.Tanh())


def convolutional():
    return nn.Sequential(
        nn.Conv2D(2, 4, 3, padding=1),
        nn.ReLU(),
        nn.Conv2D(4, 4, 3, bias_attr=False),
        nn.BatchNorm2D(4),
        nn.MaxPool2D(2),
        nn.Flatten(),
        nn.Linear(16, 4),
        nn.Tanh(),
    )


def encoder():
    return nn.TransformerEncoderLayer(8, 4, 12, dropout=0.0, normalize_before=True)


IDS = InputSpec([4, 6], "int64", "x")
MODELS = {
    "mlp": (mlp, InputSpec([4, 6, 8], name="x")),
    "convolutional": (convolutional, InputSpec([4, 2, 6, 6], name="x")),
    "encoder": (encoder, InputSpec([4, 6, 8], name="x")),
    "llama": (lambda: Llama(layers=1), IDS),
    "grouped": (lambda: Llama(layers=1, kv_heads=2), IDS),
    "experts": (lambda: MixtureOfExperts(layers=1), IDS),
}
"""The factory and the input spec of each model."""


def build(name):
    """Returns a model with the same weights each time."""
    factory, _ = MODELS[name]
    paddle.seed(0)
    return factory()


def inputs(name):
    _, spec = MODELS[name]
    rng = np.random.default_rng(0)
    if spec is IDS:
        return [rng.integers(32, size=spec.shape)]
    return [rng.normal(size=spec.shape).astype("float32")]


def graph_of(name, training):
    return _cached_graph(name, training)  # A cache would tell keywords from positional arguments.


@cache
def _cached_graph(name, training):
    _, spec = MODELS[name]
    return ps.trace(build(name), [spec], training=training)


@cache
def llama_7b():
    """Returns a 6.7B Llama with no weights allocated, and its training graph."""
    with paddle.LazyGuard():
        model = Llama(**LLAMA_7B)
        return model, ps.trace(model, [InputSpec([8, 1024], "int64", "ids")], training=True)


def random_shardings(graph, mesh, seed):
    """Shards a few random inputs and weights over each mesh axis, each on a random dimension."""
    rng = random.Random(seed)
    names = [name for name in graph.sources if not name.endswith(("_mean", "_variance"))]
    shardings = {}
    for axis in mesh:
        chosen = rng.sample(names, rng.randint(1, min(4, len(names))))
        if rng.randrange(2):
            chosen.append("x")
        for name in chosen:
            spec = shardings.setdefault(name, [None] * len(graph.sources[name].shape))
            dim = rng.randrange(len(spec))
            if axis not in spec and spec[dim] is None:
                spec[dim] = axis
    return shardings


def safe_random_plans(name, mesh, seeds, **options):
    """Yields the training plans of those random shardings that have no hazard."""
    graph = graph_of(name, training=True)
    for seed in seeds:
        plan = ps.propagate(graph, mesh, random_shardings(graph, mesh, seed), **options)
        if not ps.check(plan):
            yield plan
