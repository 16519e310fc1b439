"""Whole fleet programs on two hosts, each rank in an interpreter of its own."""

import re
import signal

import pytest

TRAIN = """
import runpy, paddle_comm

paddle_comm.enable(timeout=120)
runpy.run_module("paddle_comm._cli.fleet_program", run_name="__main__")
"""


def test_tensor_parallelism_across_hosts_under_paddles_launcher(cluster, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    results = cluster.launch("train.py")
    assert [status for status, _ in results] == [0, 0], results
    output = (tmp_path / "logs-a/workerlog.0").read_text()
    steps = re.findall(r"loss (\S+) on 4 ranks, and (\S+) serially", output)
    assert len(steps) == 4
    for loss, serial_loss in steps:
        assert float(loss) == pytest.approx(float(serial_loss), abs=1e-4)


DIE = """
import itertools, os, signal, paddle, paddle_comm
from paddle.distributed import fleet

paddle_comm.enable()
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 2, "mp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)
topology = fleet.get_hybrid_communicate_group()
for step in itertools.count():
    if step == 3 and fleet.worker_index() == VICTIM:
        os.kill(os.getpid(), signal.SIGKILL)
    for group in topology.get_model_parallel_group(), topology.get_data_parallel_group():
        paddle.distributed.all_reduce(paddle.ones([1000]), group=group)
"""


@pytest.mark.parametrize("victim", [0, 3])
def test_a_dead_rank_is_named_even_by_a_rank_that_works_only_with_others(cluster, tmp_path, victim):
    """Ranks 0 and 3 share neither a tensor-parallel nor a data-parallel group."""
    (tmp_path / "die.py").write_text(DIE.replace("VICTIM", str(victim)))
    results = cluster.run_program("die.py")
    assert results.pop(victim)[0] == -signal.SIGKILL
    for status, output in results:
        assert status == 1, output
        assert f"CommError: rank {victim} died" in output
