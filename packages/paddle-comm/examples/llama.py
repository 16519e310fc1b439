"""Decodes with a Llama-shaped model on N ranks, and checks the tokens against the serial model.

python -m paddle.distributed.launch --nproc_per_node 2 llama.py
python -m paddle.distributed.launch --nproc_per_node 2 llama.py --static
"""

import argparse
import time
from statistics import median

import paddle
from paddle import Tensor, nn

import paddle_comm.nn

HEAD_SIZE = 64
QUERIES_PER_KEY = 4

PLAN = {
    "embed": "vocab",
    "blocks.*.attention.[qkv]": "column",
    "blocks.*.attention.out": "row",
    "blocks.*.gate": "column",
    "blocks.*.up": "column",
    "blocks.*.down": "row",
    "head": "column_gather",
}

Cache = list[Tensor]  # a block's keys and values, each [batch, key heads, length, HEAD_SIZE]


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias_attr=False)


def rotation_at(position: int) -> Tensor:
    """Return the rotary position embedding as a matrix."""
    angles = position * 10_000 ** -(paddle.arange(0.0, HEAD_SIZE, 2) / HEAD_SIZE)
    sin, half = angles.sin(), HEAD_SIZE // 2
    return angles.cos().tile([2]).diag() + sin.diag(half) - sin.diag(-half)


class RmsNorm(nn.Layer):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.weight = self.create_parameter(
            [hidden], default_initializer=nn.initializer.Constant(1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * paddle.rsqrt(x.square().mean(axis=-1, keepdim=True) + 1e-6) * self.weight


class Attention(nn.Layer):
    """Attends from one new token. It counts its heads from the weights, so it can be sharded."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.q, self.out = linear(hidden, hidden), linear(hidden, hidden)
        self.k = linear(hidden, hidden // QUERIES_PER_KEY)
        self.v = linear(hidden, hidden // QUERIES_PER_KEY)

    @property
    def key_heads(self) -> int:
        return int(self.k.weight.shape[1]) // HEAD_SIZE

    def forward(self, x: Tensor, cache: Cache, rotation: Tensor) -> tuple[Tensor, Cache]:
        by_head = [0, self.key_heads, -1, HEAD_SIZE]
        queries = self.q(x).reshape(by_head) @ rotation
        keys = paddle.concat([cache[0], self.k(x).reshape(by_head) @ rotation], axis=2)
        values = paddle.concat([cache[1], self.v(x).reshape(by_head)], axis=2)
        scores = paddle.matmul(queries, keys, transpose_y=True) * HEAD_SIZE**-0.5
        mixed = paddle.matmul(nn.functional.softmax(scores), values)
        return self.out(mixed.flatten(1)), [keys, values]


class Block(nn.Layer):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        inner = hidden * 11 // 4
        self.attention_norm, self.mlp_norm = RmsNorm(hidden), RmsNorm(hidden)
        self.attention = Attention(hidden)
        self.gate, self.up = linear(hidden, inner), linear(hidden, inner)
        self.down = linear(inner, hidden)

    def forward(self, x: Tensor, cache: Cache, rotation: Tensor) -> tuple[Tensor, Cache]:
        attended, cache = self.attention(self.attention_norm(x), cache, rotation)
        x = x + attended
        normed = self.mlp_norm(x)
        return x + self.down(nn.functional.swiglu(self.gate(normed), self.up(normed))), cache


class Llama(nn.Layer):
    def __init__(self, hidden: int, layers: int, vocabulary: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, hidden)
        self.blocks = nn.LayerList([Block(hidden) for _ in range(layers)])
        self.norm, self.head = RmsNorm(hidden), linear(hidden, vocabulary)

    def forward(
        self, tokens: Tensor, rotation: Tensor, caches: list[Cache]
    ) -> tuple[Tensor, list[Cache]]:
        """Return each sequence's next token, and the caches with one more entry."""
        x, grown = self.embed(tokens), []
        for i, block in enumerate(self.blocks):
            x, cache = block(x, caches[i], rotation)
            grown.append(cache)
        return self.head(self.norm(x)).argmax(axis=-1), grown


def build(hidden: int, layers: int, vocabulary: int) -> Llama:
    paddle.seed(0)  # the same weights on every rank
    model = Llama(hidden, layers, vocabulary)
    model.eval()
    return model


@paddle.no_grad()
def decode(model: Llama, batch: int, steps: int, static: bool) -> tuple[list[list[int]], float]:
    """Return the greedy tokens of each step, and the median seconds of a step."""
    cache_shape = [batch, model.blocks[0].attention.key_heads, 0, HEAD_SIZE]
    caches = [[paddle.zeros(cache_shape), paddle.zeros(cache_shape)] for _ in model.blocks]
    step = model.forward
    if static:
        spec = paddle.static.InputSpec
        cache_spec = [spec([*cache_shape[:2], None, HEAD_SIZE]) for _ in range(2)]
        specs = [spec([batch], "int64"), spec([HEAD_SIZE] * 2), [cache_spec] * len(caches)]
        step = paddle.jit.to_static(step, input_spec=specs, full_graph=True)

    tokens, history, seconds = paddle.arange(batch), [], []
    for position in range(steps):
        start = time.perf_counter()
        tokens, caches = step(tokens, rotation_at(position), caches)
        seconds.append(time.perf_counter() - start)
        history.append(tokens.tolist())
    return history, median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hidden", type=int, default=2048, help="a multiple of 256 times N")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--vocabulary", type=int, default=8160)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--static", action="store_true", help="run under to_static")
    options = parser.parse_args()

    ranks = paddle.distributed.get_world_size()
    if options.hidden % (multiple := HEAD_SIZE * QUERIES_PER_KEY * ranks):
        parser.error(f"on {ranks} ranks, --hidden must be a multiple of {multiple}")
    if ranks > 1:
        paddle.distributed.init_parallel_env()

    model = build(options.hidden, options.layers, options.vocabulary)
    expected, _ = decode(model, options.batch, options.steps, static=False)
    paddle_comm.nn.shard(model, PLAN)
    tokens, seconds = decode(model, options.batch, options.steps, options.static)

    print(f"{ranks} ranks, through {model.head.communicator.path}: {seconds * 1e3:.1f} ms a step")
    print("The first sequence:", *(step[0] for step in tokens))
    if tokens != expected:
        raise SystemExit("The tokens differ from the serial model's.")
    print("All tokens equal the serial model's.")


if __name__ == "__main__":
    main()
