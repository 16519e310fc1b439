"""Two ranks run a sharded MLP with the collectives that paddle-spmd predicted for it."""

import subprocess
import sys

import numpy as np
import paddle
from paddle import nn

import paddle_spmd
from paddle_comm import communication


def build():
    paddle.seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)), paddle.randn([4, 8])


def run_one_rank():
    paddle.distributed.init_parallel_env()
    communication.use_custom_allreduce()
    (model, x), rank = build(), paddle.distributed.get_rank()
    up, activation, down = model
    mine = slice(16 * rank, 16 * (rank + 1))
    partial = activation(x @ up.weight[:, mine] + up.bias[mine]) @ down.weight[mine]
    output = communication.tensor_model_parallel_all_reduce(partial) + down.bias
    np.testing.assert_allclose(output.numpy(), model(x).numpy(), atol=1e-6)
    print(f"reduced {communication.tensor_byte_size(partial)} bytes")


def test_the_predicted_all_reduce_gives_the_serial_output(tmp_path):
    model, x = build()
    graph = paddle_spmd.trace(model, [paddle.static.InputSpec(x.shape)])
    shardings = {"0.weight": (None, "mp"), "2.weight": ("mp", None)}
    (collective,) = paddle_spmd.propagate(graph, paddle_spmd.Mesh(mp=2), shardings).collectives
    assert (collective.kind, collective.layer) == ("all_reduce", "2")

    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node=2"]
    options = ["--host=127.0.0.1", f"--log_dir={tmp_path}"]
    subprocess.run([*launcher, *options, __file__], check=True, cwd=tmp_path)
    for rank in range(2):
        assert f"reduced {collective.bytes} bytes" in (tmp_path / f"workerlog.{rank}").read_text()


if __name__ == "__main__":
    run_one_rank()
