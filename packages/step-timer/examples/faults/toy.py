"""What the fault scripts share: a small model, in the framework that FRAMEWORK names.

None of them knows of step-timer. FAULT=0 makes each its own healthy control, and each ends by
printing the seconds that it measured for its fault.
"""

import os
import time
from contextlib import contextmanager

import numpy as np

FAULT = float(os.environ.get("FAULT", "1"))
IS_TORCH = os.environ.get("FRAMEWORK", "torch") == "torch"
WIDTH = 16

if IS_TORCH:
    import torch as framework
    from torch.utils.data import DataLoader, Dataset

    framework.set_num_threads(1)
else:
    import paddle as framework
    from paddle.io import DataLoader, Dataset

nn = framework.nn
_planted = []


@contextmanager
def planted():
    start = time.perf_counter()
    yield
    _planted.append(time.perf_counter() - start)


def work(seconds):
    """Stand in for work that the healthy control does too."""
    time.sleep(seconds)


def delay(seconds):
    """Lose time to the fault."""
    if FAULT and seconds:
        with planted():
            work(seconds * FAULT)


def finish():
    if _planted:
        print(f"planted {sum(_planted):.3f}", flush=True)


class Rows(Dataset):
    def __init__(self, count, read_seconds):
        self.rows = np.random.default_rng(0).random((count, WIDTH), "float32")
        self.read_seconds = read_seconds

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if index % 4 == 0:  # once for each batch
            delay(self.read_seconds)
        return self.rows[index]


def loader(batches, read_seconds=0):
    return DataLoader(Rows(4 * batches, read_seconds), batch_size=4)


class Model(nn.Module if IS_TORCH else nn.Layer):
    def __init__(self, meanwhile=None):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        self.meanwhile = meanwhile

    def forward(self, x):
        if self.meanwhile:
            self.meanwhile()
        return self.second(self.first(x).tanh()).mean()


def optimizer_for(model):
    if IS_TORCH:
        return framework.optim.SGD(model.parameters(), lr=0.01)
    return framework.optimizer.AdamW(0.01, parameters=model.parameters())


def update(optimizer):
    optimizer.step()
    if IS_TORCH:
        optimizer.zero_grad()
    else:
        optimizer.clear_grad()
