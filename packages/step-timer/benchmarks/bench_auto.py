"""What automatic timing adds to a real, tiny training step, beside TraceML and Lightning.

Each timer runs in a fork of one warm process. They take short turns on one core with an untimed
fork, and the figure is the median difference between neighbouring turns. That is the cost of the
probes. The last figure adds the sampler: it is the CPU time of all threads in a step of 10 ms.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from unittest.mock import patch

import step_timer
from step_timer._sampling.ticker import Ticker

os.environ["FRAMEWORK"] = "torch" if find_spec("torch") and "paddle" not in sys.argv else "paddle"
sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "faults"))
import toy

TURNS, STEPS = 200, 10  # TraceML queues 2,048 steps
LONG_STEPS = 150


def make_step(submodules):
    model = toy.nn.Sequential(toy.Model(), *(toy.nn.Identity() for _ in range(submodules - 3)))
    optimizer = toy.optimizer_for(model)

    def parts():
        batches = iter(toy.loader((TURNS + 5) * STEPS))
        return (
            lambda: next(batches),
            model,
            lambda loss: loss.backward(),
            lambda: toy.update(optimizer),
        )

    return parts


def untimed(fetch, forward, backward, update):
    return lambda: (backward(forward(fetch())), update())


def ours(*parts):
    """The probes alone, since the sampler's cost depends on the time and not on the steps."""
    with patch.object(Ticker, "start"):
        step_timer.auto(os.environ["BENCH_OUT"])
    return untimed(*parts)


def traceml(fetch, forward, backward, update):
    """Its instrumentation alone, with no sampler thread and no aggregator process."""
    import traceml_ai

    with patch("traceml_ai.sdk.initial._start_runtime_for_init"):
        assert not traceml_ai.init().disabled

    def step():
        batch = fetch()
        with traceml_ai.trace_step(forward):
            backward(forward(batch))
            update()

    return step


def lightning(fetch, forward, backward, update):
    """Four actions. Its Trainer makes several times as many."""
    from lightning.pytorch.profilers import SimpleProfiler

    profile = SimpleProfiler().profile

    def step():
        with profile("fetch"):
            batch = fetch()
        with profile("forward"):
            loss = forward(batch)
        with profile("backward"):
            backward(loss)
        with profile("optimizer"):
            update()

    return step


def work(pipe, timer, parts):
    step = timer(*parts())
    while pipe.recv():
        step()  # to warm the caches again
        start = time.perf_counter()
        for _ in range(STEPS - 1):
            step()
        pipe.send((time.perf_counter() - start) / (STEPS - 1) * 1e6)


def compare(timer, parts):
    context, pipes, samples = multiprocessing.get_context("fork"), [], []
    for kind in untimed, timer:
        near, far = context.Pipe()
        pipes.append((near, context.Process(target=work, args=(far, kind, parts))))
        pipes[-1][1].start()
        far.close()
    for _ in range(TURNS):
        samples.append([pipe.send(True) or pipe.recv() for pipe, _ in pipes])
    for pipe, process in pipes:
        pipe.send(False)
        process.join()
    return median(plain for plain, _ in samples), median(timed - plain for plain, timed in samples)


def cpu_per_long_step(pipe, is_timed):
    """The model sleeps, as a host does while its device works, so the CPU time is all overhead."""
    if is_timed:
        step_timer.auto(os.environ["BENCH_OUT"])
    optimizer = toy.optimizer_for(model := toy.Model(lambda: time.sleep(0.0095)))
    for step, batch in enumerate(toy.loader(LONG_STEPS + 20)):
        if step == 20:
            start = time.process_time(), time.perf_counter()
        model(batch).backward()
        toy.update(optimizer)
    ends = time.process_time(), time.perf_counter()
    pipe.send([(end - began) / LONG_STEPS * 1e6 for began, end in zip(start, ends, strict=True)])


def compare_long_steps():
    context, rounds = multiprocessing.get_context("fork"), []
    for is_timed in [False, True] * 5:
        near, far = context.Pipe()
        (process := context.Process(target=cpu_per_long_step, args=(far, is_timed))).start()
        rounds.append(near.recv())
        process.join()
    pairs = list(zip(rounds[::2], rounds[1::2], strict=True))
    for index, name in enumerate(["CPU", "wall"]):
        extra = sorted(timed[index] - plain[index] for plain, timed in pairs)
        step = median(plain[1] for plain, _ in pairs)
        print(
            f"with the sampler, {name:5}{median(extra):+6.0f} us ({extra[0]:+.0f} to "
            f"{extra[-1]:+.0f}) on {step:.0f} us: {median(extra) / step:.2%}"
        )


if __name__ == "__main__":
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    timers = [ours, traceml, lightning] if toy.IS_TORCH and "alone" not in sys.argv else [ours]
    with tempfile.TemporaryDirectory() as os.environ["BENCH_OUT"]:
        for submodules in 3, 500:
            parts = make_step(submodules)
            for timer in timers:
                plain, extra = map(
                    median, zip(*(compare(timer, parts) for _ in range(3)), strict=True)
                )
                name = "step-timer" if timer is ours else timer.__name__
                print(f"{submodules:4} submodules  {name:11}{extra:+8.1f} us on {plain:.0f} us")
        compare_long_steps()
