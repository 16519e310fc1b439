"""The cost of timing a four-phase step, beside five bare clock reads."""

import time
from importlib import import_module
from importlib.util import find_spec
from statistics import median
from timeit import repeat

from step_timer import StepTimer

timer = StepTimer()


def bare():
    time.perf_counter()
    time.perf_counter()
    time.perf_counter()
    time.perf_counter()
    time.perf_counter()


def timed(enabled=True):
    timer.reset(enabled)
    for name in "start", "fetch", "fwd", "bwd", "opt":
        timer.mark(name)
    timer.profile(1024)


def microseconds(step):
    return median(repeat(step, number=2000, repeat=15)) / 2000 * 1e6


def report(label, step):
    cost = microseconds(step)
    print(f"{label:28}{cost:8.2f} us{cost / microseconds(bare):8.1f}x five clock reads")


if __name__ == "__main__":
    report("disabled", lambda: timed(enabled=False))
    report("enabled, no framework", timed)
    for name in filter(find_spec, ["torch", "paddle"]):
        import_module(name)
        report(f"enabled, {name} loaded", timed)
