"""Two data-parallel ranks. Rank 1 is slow in the phase that SLOW names.

It starts both ranks itself, unless a launcher has.
"""

import os
import tempfile

import toy

SLOW = os.environ.get("SLOW", "forward")


def train(rank, parallel):
    def lag(phase):
        if rank == 1 and phase == SLOW:
            toy.delay(0.02)

    def tracked(x):
        x.register_hook(lambda gradient: lag("backward"))
        return x

    inner = toy.Model(meanwhile=lambda: lag("forward"))
    if toy.IS_TORCH:
        inner.second.register_forward_hook(lambda module, args, output: tracked(output))
    model, optimizer = parallel(inner), toy.optimizer_for(inner)
    read_seconds = 0.02 if rank == 1 and SLOW == "fetch" else 0
    for batch in toy.loader(50, read_seconds):
        model(batch).backward()
        if not toy.IS_TORCH:
            for parameter in inner.parameters():
                toy.framework.distributed.all_reduce(parameter.grad)
        toy.update(optimizer)
        lag("other")
    toy.finish()


def on_torch(rank, address):
    toy.framework.distributed.init_process_group("gloo", address, rank=rank, world_size=2)
    train(rank, toy.nn.parallel.DistributedDataParallel)
    toy.framework.distributed.destroy_process_group()


def on_paddle():
    toy.framework.distributed.init_parallel_env()
    train(toy.framework.distributed.get_rank(), lambda model: model)


if __name__ == "__main__":
    if "PADDLE_TRAINER_ID" in os.environ:
        on_paddle()
    elif not toy.IS_TORCH:
        toy.framework.distributed.spawn(on_paddle, nprocs=2, backend="gloo")
    elif "RANK" in os.environ:
        on_torch(int(os.environ["RANK"]), "env://")
    else:
        with tempfile.TemporaryDirectory() as folder:
            toy.framework.multiprocessing.start_processes(
                on_torch,
                (f"file://{folder}/store",),
                2,
                start_method=os.environ.get("START", "fork"),
            )
