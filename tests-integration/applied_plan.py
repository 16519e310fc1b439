"""One rank that applies a plan: `applied_plan.py DEVICE FOLDER`, where the folder has the plan."""

import json
import sys
from pathlib import Path

import paddle
import paddle.distributed as dist
from paddle import nn

import paddle_spmd

SHAPE = [4, 8]


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.position = self.create_parameter(SHAPE)
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return self.down(paddle.tanh(self.up(x + self.position))).square().mean()


def gradients(prepare):
    paddle.seed(0)
    model = prepare(Model())
    model(paddle.randn(SHAPE)).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def main(device, folder):
    if device == "cpu":
        paddle.set_device("cpu")
    dist.init_parallel_env()
    plan = paddle_spmd.Plan.load(folder / "plan.json")
    serial = gradients(lambda model: model)
    sharded = gradients(lambda model: paddle_spmd.apply(plan, model))
    errors = {
        name: float((dist.unshard_dtensor(sharded[name]) - full).norm() / full.norm())
        for name, full in serial.items()
    }
    (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(errors))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
