"""A report and a page over 64 ranks of 100,000 steps, beside reading the logs' bytes.

Steps take a second, so each is a line of its own, which is the most work for the reader.
"""

import base64
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from step_timer._analysis.logs import RECORD
from step_timer._events import log_format

RANKS, STEPS, SLOW_RANK = 64, 100_000, 37
NAMES = ["other", "fetch", "forward", "backward", "optimizer"]
EVENTS = [2, 3, 2, 4, 4, 5, 2, 6, log_format.STEP]
"""The kinds of one step, as `auto` records them."""
SECONDS = np.array([0.002, 0.01, 0.001, 0.3, 0.01, 0.6, 0.001, 0.07, 0.0])


def write_logs(folder):
    rng = np.random.default_rng(0)
    kinds = [log_format.STEPS_BEFORE, log_format.TIME_BEFORE, *EVENTS, *log_format.COUNTS.values()]
    for rank in range(RANKS):
        lengths = SECONDS * rng.uniform(0.95, 1.05, (STEPS, len(EVENTS)))
        if rank == SLOW_RANK:
            lengths[:, 3] += 0.2
        lengths[:, 5] += 1.2 - lengths.sum(axis=1)  # all meet in backward
        ends = lengths.cumsum().reshape(lengths.shape)
        records = np.empty((STEPS, len(kinds)), RECORD)
        records["kind"] = kinds
        starts, counts = np.append(0, ends[:-1, -1]), np.tile([8000, 8192, 4], (STEPS, 1))
        records["value"] = np.column_stack([np.arange(STEPS), starts, ends, counts])
        text = np.frombuffer(base64.b64encode(records.tobytes()), np.uint8).reshape(STEPS, -1)
        header = {"format": log_format.FORMAT, "version": 1, "rank": rank, "world_size": RANKS}
        header |= {"host": f"node{rank // 8}", "opened": 1e9, "epoch": 1e9, "started": 0}
        header |= {"flops": dict.fromkeys(["per_step", "per_token", "peak"]), "measured": []}
        with Path(folder, f"rank{rank}{log_format.SUFFIX}").open("wb") as file:
            file.write(f"{json.dumps(header)}\n{json.dumps({'names': NAMES})}\n".encode())
            file.write(np.pad(text, [(0, 0), (0, 1)], constant_values=ord("\n")).tobytes())
            file.write(b'{"closed": true}\n')
            os.fsync(file.fileno())


def measure(folder):
    start = time.perf_counter()
    size = sum(len(path.read_bytes()) for path in Path(folder).glob("*.steps"))
    reading, page = time.perf_counter() - start, Path(folder, "page.html")
    command = [sys.executable, "-m", "step_timer", "report", folder, "--json", "--html", page]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        (finding,) = json.load(process.stdout)["findings"]
        usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - start
    print(
        f"{size / 1e9:.2f} GB of logs: {seconds:.1f} s, {seconds / reading:.0f}x reading them; "
        f"{usage.ru_maxrss / 1e3:.0f} MB of memory; a page of {page.stat().st_size / 1e6:.2f} MB. "
        f"Found: {finding['kind']}, rank {finding['rank']}, {finding['seconds']:,.0f} s of 20,000."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_logs(scratch)
        measure(scratch)
