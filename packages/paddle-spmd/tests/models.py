"""Decoder models written the way users write them, with no code for sharding."""

import paddle
from paddle import nn
from paddle.nn import functional as F

LLAMA_7B = {"vocab": 32000, "width": 4096, "hidden": 11008, "heads": 32, "layers": 32}
"""6.7 billion parameters."""

MEGATRON = {
    **{f"layers.*.attn.{name}.weight": (None, "mp") for name in ("q", "k", "v")},
    **{f"layers.*.mlp.{name}.weight": (None, "mp") for name in ("gate", "up")},
    "layers.*.attn.o.weight": ("mp", None),
    "layers.*.mlp.down.weight": ("mp", None),
}


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias_attr=False)


class RMSNorm(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.weight = self.create_parameter([width], default_initializer=nn.initializer.Constant(1))

    def forward(self, x):
        return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


def rotary_tables(length, size, dtype):
    frequencies = 1 / 10000 ** (paddle.arange(0, size, 2, dtype="float32") / size)
    angles = paddle.outer(paddle.arange(length, dtype="float32"), frequencies)
    angles = paddle.concat([angles, angles], axis=-1)
    return angles.cos().astype(dtype), angles.sin().astype(dtype)


def rotate(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + paddle.concat([-x[..., half:], x[..., :half]], axis=-1) * sin


class Attention(nn.Layer):
    def __init__(self, width, heads, kv_heads):
        super().__init__()
        self.size, self.group = width // heads, heads // kv_heads
        self.q = linear(width, width)
        self.k = linear(width, kv_heads * self.size)
        self.v = linear(width, kv_heads * self.size)
        self.o = linear(width, width)

    def split_heads(self, x):
        return x.reshape([x.shape[0], x.shape[1], -1, self.size]).transpose([0, 2, 1, 3])

    def share_heads(self, x):
        batch, heads, length, size = x.shape
        x = x.unsqueeze(2).expand([batch, heads, self.group, length, size])
        return x.reshape([batch, heads * self.group, length, size])

    def forward(self, x, cos, sin, mask):
        q = rotate(self.split_heads(self.q(x)), cos, sin)
        k = rotate(self.split_heads(self.k(x)), cos, sin)
        v = self.split_heads(self.v(x))
        if self.group > 1:
            k, v = self.share_heads(k), self.share_heads(v)
        scores = paddle.matmul(q, k, transpose_y=True) * self.size**-0.5 + mask
        mixed = paddle.matmul(F.softmax(scores), v)
        return self.o(mixed.transpose([0, 2, 1, 3]).reshape(x.shape))


class MLP(nn.Layer):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up = linear(width, hidden), linear(width, hidden)
        self.down = linear(hidden, width)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Experts(nn.Layer):
    """Runs every expert on every token, and weights the outputs by the router's top choices."""

    def __init__(self, width, hidden, experts, top_k):
        super().__init__()
        self.top_k = top_k
        self.router = linear(width, experts)
        self.gate = self.create_parameter([experts, width, hidden])
        self.up = self.create_parameter([experts, width, hidden])
        self.down = self.create_parameter([experts, hidden, width])

    def forward(self, x):
        tokens = x.reshape([-1, x.shape[-1]])
        scores, chosen = paddle.topk(F.softmax(self.router(tokens)), self.top_k)
        scores = scores / scores.sum(-1, keepdim=True)
        choices = F.one_hot(chosen, self.gate.shape[0]).astype(x.dtype)
        weights = (choices * scores.unsqueeze(-1)).sum(1)
        hidden = F.silu(paddle.matmul(tokens, self.gate)) * paddle.matmul(tokens, self.up)
        outputs = paddle.matmul(hidden, self.down)
        return (outputs * weights.transpose([1, 0]).unsqueeze(-1)).sum(0).reshape(x.shape)


class Block(nn.Layer):
    def __init__(self, width, attn, mlp):
        super().__init__()
        self.attn_norm, self.attn = RMSNorm(width), attn
        self.mlp_norm, self.mlp = RMSNorm(width), mlp

    def forward(self, x, cos, sin, mask):
        x = x + self.attn(self.attn_norm(x), cos, sin, mask)
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Layer):
    def __init__(self, *, vocab=32, width=16, hidden=24, heads=4, kv_heads=None, layers=2, mlp=MLP):
        super().__init__()
        self.head_size = width // heads
        self.embed = nn.Embedding(vocab, width)
        self.layers = nn.LayerList(
            Block(width, Attention(width, heads, kv_heads or heads), mlp(width, hidden))
            for _ in range(layers)
        )
        self.norm, self.head = RMSNorm(width), linear(width, vocab)

    def forward(self, ids):
        x, length = self.embed(ids), ids.shape[1]
        cos, sin = rotary_tables(length, self.head_size, x.dtype)
        mask = paddle.triu(paddle.full([length, length], -1e4, x.dtype), diagonal=1)
        for layer in self.layers:
            x = layer(x, cos, sin, mask)
        return self.head(self.norm(x))


class MixtureOfExperts(Llama):
    def __init__(self, *, experts=4, top_k=2, **sizes):
        super().__init__(mlp=lambda width, hidden: Experts(width, hidden, experts, top_k), **sizes)


class Calls(nn.Layer):
    """Returns `function(self, *inputs)`. The function can use this layer's `linear`."""

    def __init__(self, function, width=4):
        super().__init__()
        self.function, self.linear, self.cache = function, nn.Linear(width, width), []

    def forward(self, *inputs):
        return self.function(self, *inputs)
