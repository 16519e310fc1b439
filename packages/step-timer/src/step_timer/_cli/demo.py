"""Times a real training loop."""

import random
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

from rich.console import RenderableType

from step_timer._blocking import StepTimer
from step_timer._cli import shell, workloads

WARM_UP = 3
PHASES = {"fetch": "fetch", "fwd": "forward", "bwd": "backward", "opt": "optimizer"}


def run(
    framework: workloads.Framework, steps: int, announce: Callable[[str], None]
) -> dict[str, Any]:
    announce(f"Training with {framework}")
    workload = workloads.WORKLOADS[framework]()
    tokens = workloads.BATCH * workloads.LENGTH
    rng, timer = random.Random(0), StepTimer()
    profiles, losses = [], []
    for step in range(WARM_UP + steps):
        timer.reset(enabled=step >= WARM_UP)
        timer.mark("start")
        batch = workloads.fetch(rng)
        timer.mark("fetch")
        loss = workload.forward(batch)
        timer.mark("fwd")
        workload.backward(loss)
        timer.mark("bwd")
        workload.update()
        timer.mark("opt")
        if profile := timer.profile(tokens):
            profiles.append(profile)
        losses.append(loss if isinstance(loss, float) else loss.item())

    step_ms = fmean(profile["step_ms"] for profile in profiles)
    return {
        "framework": framework,
        "model": workload.model,
        "steps": len(profiles),
        "step_ms": step_ms,
        "phases_ms": {
            name: fmean(profile[f"{mark}_ms"] for profile in profiles)
            for mark, name in PHASES.items()
        },
        "tokens_per_s": tokens / step_ms * 1000,
        "first_loss": losses[0],
        "last_loss": losses[-1],
    }


def render(result: dict[str, Any]) -> Iterator[RenderableType]:
    step_ms = result["step_ms"]
    yield shell.table(
        f"A {result['model']} in {result['framework']}: mean of {result['steps']} steps",
        ["phase", ">ms", ">share", ""],
        (
            [name, f"{ms:.2f}", f"{ms / step_ms:.0%}", "#" * round(30 * ms / step_ms)]
            for name, ms in result["phases_ms"].items()
        ),
    )
    yield (
        f"{step_ms:.2f} ms a step, {result['tokens_per_s']:,.0f} tokens/s. "
        f"The loss went from {result['first_loss']:.3g} to {result['last_loss']:.3g}."
    )
