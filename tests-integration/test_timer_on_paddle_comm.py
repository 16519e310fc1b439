"""step-timer times fleet's collectives under `paddle-comm run`, and neither breaks the other."""

import subprocess
import sys

import pytest

import step_timer

PROGRAM = """
import sys, paddle
from paddle.distributed import fleet

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 1, "pp_degree": 1, sys.argv[1]: 2}
fleet.init(is_collective=True, strategy=strategy)
net = paddle.nn.Linear(8, 8)
if sys.argv[1] == "mp_degree":
    net = fleet.meta_parallel.ColumnParallelLinear(8, 8, gather_output=True)
optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(0.01, net.parameters()))
model = fleet.distributed_model(net)
for (x,) in paddle.io.DataLoader(paddle.io.TensorDataset([paddle.ones([80, 8])]), batch_size=8):
    model(x).mean().backward()
    optimizer.step()
    optimizer.clear_grad()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("degree", "samples"), [("dp_degree", 160), ("mp_degree", 80), ("sharding_degree", 160)]
)
def test_collectives_are_timed_and_samples_count_once(tmp_path, degree, samples):
    (tmp_path / "train.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "step_timer", "run", "-m", "paddle_comm", "run", "train.py"]
    subprocess.run([*command, degree], cwd=tmp_path, check=True)
    report = step_timer.report(tmp_path / "step-timer-logs")
    assert (report["steps"], report["rates"]["samples"]["total"]) == (10, samples)
    assert report["communication"]["seconds"] > 0
