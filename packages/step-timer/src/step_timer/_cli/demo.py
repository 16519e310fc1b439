"""Records a real training loop whose loader is slow, and reports on it."""

import random
import time
from collections.abc import Callable, Iterator
from tempfile import TemporaryDirectory
from typing import Any

from rich.console import RenderableType

from step_timer._analysis import job, summary
from step_timer._cli import reports, workloads
from step_timer._events.names import BACKWARD, FETCH, FORWARD, OPTIMIZER
from step_timer._recorder import Recorder
from step_timer._runs import selection

PHASES = FETCH, FORWARD, BACKWARD, OPTIMIZER
WARMUP_STEPS = 3
STORAGE_SECONDS = 0.03
"""The planted fault: each batch takes this long to arrive."""


def run(
    framework: workloads.Framework, steps: int, announce: Callable[[str], None]
) -> dict[str, Any]:
    announce(f"Training with {framework}")
    workload, rng = workloads.WORKLOADS[framework](), random.Random(0)
    tokens = workloads.BATCH * workloads.LENGTH

    def train(recorder: Recorder) -> Any:
        time.sleep(STORAGE_SECONDS)
        batch = workloads.fetch(rng)
        recorder.mark(FETCH)
        loss = workload.forward(batch)
        recorder.mark(FORWARD)
        workload.backward(loss)
        recorder.mark(BACKWARD)
        workload.update()
        recorder.mark(OPTIMIZER)
        recorder.step(tokens=tokens, samples=workloads.BATCH)
        return loss

    with Recorder() as unlogged:
        losses = [train(unlogged) for _ in range(WARMUP_STEPS)]
    with TemporaryDirectory() as folder:
        with Recorder(folder) as recorder:
            losses += [train(recorder) for _ in range(steps)]
        report = summary.summarize(job.aggregate(selection.find(folder)))

    phases_ms = {name: 1e3 * report["phases"][name]["seconds"] / steps for name in PHASES}
    step_ms = sum(phases_ms.values())
    return {
        "framework": framework,
        "model": workload.model,
        "steps": report["steps"],
        "step_ms": step_ms,
        "phases_ms": phases_ms,
        "tokens_per_s": tokens / step_ms * 1000,
        "first_loss": _to_float(losses[0]),
        "last_loss": _to_float(losses[-1]),
        "report": report,
    }


def _to_float(loss: Any) -> float:
    return loss if isinstance(loss, float) else float(loss.item())


def render(result: dict[str, Any]) -> Iterator[RenderableType]:
    yield f"A {result['model']} in {result['framework']}, whose loader is slow on purpose\n"
    yield from reports.render(result["report"])
    yield f"The loss went from {result['first_loss']:.3g} to {result['last_loss']:.3g}."
