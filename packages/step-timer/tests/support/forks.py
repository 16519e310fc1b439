"""A timed program on a GPU that forks in every way, and prints each child's exit status.

It is a script, so that a child can end as an interpreter does, by destroying all its objects.
"""

import ctypes
import gc
import json
import multiprocessing
import os
import sys

import torch

import step_timer

FORKS = {"os": os.fork, "libc, which runs no hook": ctypes.PyDLL(None).fork}


class OwnLoader(torch.utils.data.DataLoader):
    def __iter__(self):  # as torchdata's, it does not call its base's
        return self._get_iterator()


def train(device):
    model = torch.nn.Linear(2, 2, device=device)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(5):
        model(torch.ones(2, device=device)).sum().backward()
        optimizer.step()
        if recorder:
            recorder.step(tokens=torch.ones((), device=device))


def drop_the_timer():
    global recorder
    if recorder:
        recorder.close()
    recorder = None
    gc.collect()


def time_on_the_cpu():
    for _ in range(5000 if recorder else 0):  # enough to write
        recorder.mark("fetch")
    drop_the_timer()


timer, out = sys.argv[1:]
recorder = step_timer.Recorder(out) if timer == "recorder" else step_timer.auto(out)
train("cuda")
statuses = {}
for name, fork in FORKS.items():
    for work in int, time_on_the_cpu:
        if not (child := fork()):
            work()
            sys.exit()
        statuses[f"{name}: {work.__name__}"] = os.waitpid(child, 0)[1]
process = multiprocessing.get_context("fork").Process(target=drop_the_timer)
process.start()
process.join()
statuses["multiprocessing"] = process.exitcode
for loader in torch.utils.data.DataLoader, OwnLoader:
    statuses[loader.__name__] = len(list(loader(range(2), num_workers=1, timeout=60))) - 2
train("cuda")
torch.cuda.synchronize()
print(json.dumps(statuses))
