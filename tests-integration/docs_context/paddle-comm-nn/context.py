"""A model with the page's names, on ranks that have joined."""

import paddle
from paddle import nn

__all__ = ["build_model"]

paddle.distributed.init_parallel_env()


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.gate_up, self.down = nn.Linear(8, 32), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(nn.functional.swiglu(self.gate_up(x)))


def build_model():
    paddle.seed(0)
    embed, blocks = nn.Embedding(10, 8), nn.Sequential(Block(), Block())
    return nn.Sequential(("embed", embed), ("blocks", blocks), ("head", nn.Linear(8, 10)))


def check(names):
    assert list(names["logits"].shape) == [1, 3, 5]
    model = names["model"]
    first, second = model.embed.communicator.all_gather(model.blocks[0].down.bias.grad).chunk(2)
    assert first.tolist() == second.tolist()
