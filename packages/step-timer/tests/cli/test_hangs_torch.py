"""Real ranks and real loader workers that hang. Each case pays for one import of torch."""

import pytest

from step_timer import report

from ..support.programs import line_of
from ..support.stuck import announcement, running

pytestmark = pytest.mark.slow

PROGRAM = """
import os, signal, sys, torch, torch._dynamo
import torch.distributed as dist
how = sys.argv[1]

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if (how, index, dist.get_rank()) == ("worker", 20, 1):
            signal.pause()  # worker
        return torch.ones(2)

def train(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=3)
    other = dist.new_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters())
    loader = torch.utils.data.DataLoader(Rows(), 2, num_workers=int(how == "worker"))
    for step, batch in enumerate(loader):
        if (how, step, rank) == ("left", 10, 1):
            break
        model(batch).sum().backward()  # others
        optimizer.step()
    dist.barrier(other)  # left

torch.multiprocessing.start_processes(train, nprocs=3, start_method="fork")
"""


@pytest.mark.parametrize("how", ["worker", "left"])
def test_the_rank_that_causes_a_hang_is_named_with_where_the_others_wait(tmp_path, how):
    with running(tmp_path, PROGRAM, how) as job:
        cause, others = (line_of(tmp_path / "train.py", marker) for marker in (how, "others"))
        said = announcement(job, f"train.py:{cause} ")
        assert "Rank 1 on" in said
        assert f"Ranks 0, 2 wait at train.py:{others} in train" in said
        result = report(tmp_path / "step-timer-logs")
    finding = result["findings"][0]
    assert (finding["kind"], finding["rank"], finding["where"][0]["line"]) == ("hang", 1, cause)
    assert result["steps"] == 10
