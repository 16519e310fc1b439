"""What `tune` says: the winner, why it wins, what ruled out the others, and its settings."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from paddle_spmd._cli import shell, units
from paddle_spmd._tuning.estimate import Estimate
from paddle_spmd._tuning.layout import Layout
from paddle_spmd._tuning.step import Job
from paddle_spmd._tuning.tune import Tuning, shortfall

Report = dict[str, Any]


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def summarize(
    job: Job, cluster: str, tuning: Tuning, *, enough: int | None, speed: float | None, top: int
) -> Report:
    """`enough` is how many devices would do if nothing fits, and `speed` a calibration's factor."""
    report: Report = {
        "model": job.model.name,
        "parameters": job.model.parameters,
        "devices": tuning.tried[0].layout.devices,
        "cluster": cluster,
        "device_memory_bytes": job.cluster.memory_bytes,
        "global_batch": job.global_batch,
        "seq_len": job.seq_len,
        "calibrated_speed": speed,
        "tried": len(tuning.tried),
        "fitting": len(tuning.ranked),
        "estimates": list(map(_record, _distinct(tuning.ranked)[:top])),
    }
    if not tuning.ranked:
        return report | {"error": shortfall(job, tuning, enough), "devices_that_fit": enough}
    best = tuning.ranked[0]
    return report | {
        "why": _why(tuning.ranked),
        "alternatives": list(_alternatives(best, tuning.tried)),
        "trainer_arguments": best.trainer_arguments,
        "model_arguments": best.model_arguments,
        "hybrid_configs": best.hybrid_configs,
        "assumptions": list(best.assumptions),
    }


def _degrees(estimate: Estimate) -> tuple[int, ...]:
    layout = estimate.layout
    return layout.dp, layout.tp, layout.pp, layout.cp, layout.ep


def _distinct(ranked: list[Estimate]) -> list[Estimate]:
    """Keep the fastest estimate of each way to divide the devices."""
    fastest: dict[tuple[int, ...], Estimate] = {}
    for estimate in ranked:
        fastest.setdefault(_degrees(estimate), estimate)
    return list(fastest.values())


def _times(estimate: Estimate) -> dict[str, float]:
    exposed = {f"{kind} communication": t for kind, t in estimate.communication_seconds.items()}
    return {"compute": estimate.compute_seconds, **exposed, "bubble": estimate.bubble_seconds}


def _record(estimate: Estimate) -> Report:
    return {
        "name": str(estimate.layout),
        "layout": asdict(estimate.layout),
        "seconds": estimate.seconds,
        "memory_bytes": estimate.memory_bytes,
        "mfu": estimate.mfu,
        "tokens_per_s": estimate.tokens_per_s,
        "time": _times(estimate),
        "memory": estimate.memory._asdict(),
        "stage_layers": list(estimate.stage_layers),
        "traffic": [item._asdict() for item in estimate.traffic],
        "warnings": list(estimate.warnings),
    }


def _slower(other: Estimate, best: Estimate) -> str:
    ours, theirs = _times(best), _times(other)
    part = max(ours, key=lambda name: theirs[name] - ours[name])
    if (loss := other.seconds / best.seconds - 1) < 0.0005:
        return f"is as fast, and needs {gigabytes(other.memory_bytes)}"
    return f"is {loss:.1%} slower, with {units.seconds(theirs[part] - ours[part])} more of {part}"


def _why(ranked: list[Estimate]) -> str:
    best, *others = _distinct(ranked)
    share = f"It computes for {best.compute_seconds / best.seconds:.0%} of a step"
    if not others:
        return f"{share}, and no other way to divide the devices fits."
    return (
        f"{share}. The best other way to divide the devices, {others[0].layout}, "
        f"{_slower(others[0], best)}."
    )


def _alternatives(best: Estimate, tried: list[Estimate]) -> Iterator[Report]:
    """For each obvious alternative, take its best layout, and say what ruled that out."""
    won = best.layout

    def is_like(layout: Layout) -> bool:
        return (layout.dp, layout.tp, layout.pp, layout.cp) == (won.dp, won.tp, won.pp, won.cp)

    kinds: dict[str, Callable[[Layout], bool]] = {
        "Plain data parallelism": lambda x: x.dp == x.devices and x.zero == 0,
        "ZeRO-3 alone": lambda x: x.dp == x.devices and x.zero == 3,
        "Less tensor parallelism": lambda x: x.tp < won.tp,
        "More tensor parallelism": lambda x: x.tp > won.tp,
        "No pipeline": lambda x: x.pp == 1 < won.pp,
        "A longer pipeline" if won.pp > 1 else "A pipeline": lambda x: x.pp > won.pp,
        "No recomputation": lambda x: x.recompute == "none" != won.recompute and is_like(x),
        "Full recomputation": lambda x: x.recompute == "full" != won.recompute,
        "A larger micro-batch": lambda x: (
            x.micro_batch > won.micro_batch and x.recompute == won.recompute and is_like(x)
        ),
    }

    def rank(estimate: Estimate) -> tuple[float, ...]:
        size = estimate.seconds if estimate.fits else estimate.memory_bytes
        return len(estimate.warnings), not estimate.fits, size

    chosen = {
        name: min(members, key=rank)
        for name, is_member in kinds.items()
        if not is_member(won) and (members := [x for x in tried if is_member(x.layout)])
    }
    fastest = min((x for x in tried if x.fits), key=lambda estimate: estimate.seconds)
    if fastest.seconds < best.seconds:
        chosen["The fastest, in another framework"] = fastest
    for name, other in chosen.items():
        if not other.fits:
            verdict = f"needs {gigabytes(other.memory_bytes)}."
        elif len(other.warnings) > len(best.warnings):
            objection = next(text for text in other.warnings if text not in best.warnings)
            verdict = f"takes {units.seconds(other.seconds)}. {objection}"
        else:
            verdict = f"{_slower(other, best)}."
        yield {"alternative": name, "name": str(other.layout), "verdict": verdict}


def heading(report: Report) -> str:
    return (
        f"{report['model']} ({report['parameters'] / 1e9:.3g}B parameters) on {report['devices']} "
        f"x {report['cluster']}, {report['global_batch']} sequences of {report['seq_len']} tokens"
    )


def totals(report: Report) -> Iterator[tuple[str, str, str]]:
    """Yield the name, value and detail of each of the winner's headline figures."""
    best, limit = report["estimates"][0], report["device_memory_bytes"]
    times = (f"{name} {units.seconds(time)}" for name, time in best["time"].items() if time)
    yield "A step", units.seconds(best["seconds"]), ", ".join(times)
    sizes = (f"{name} {size / 1e9:.1f}" for name, size in best["memory"].items())
    available = f" of {gigabytes(limit)}" if limit else ""
    yield "Memory a device", gigabytes(best["memory_bytes"]) + available, ", ".join(sizes)
    yield "Throughput", f"{best['tokens_per_s']:,.0f} tokens/s", f"MFU {best['mfu']:.1%}"


def assumptions(report: Report) -> list[str]:
    speed = report["calibrated_speed"]
    basis = (
        f"The devices' speed is calibrated to your step, at {speed:.2f} times the preset's."
        if speed
        else "The speeds are fitted to published PyTorch runs. --measured calibrates them to yours."
    )
    return [basis, *report["assumptions"]]


def settings(report: Report) -> dict[str, str]:
    """Return the text to paste, by its title."""

    def yaml(arguments: Mapping[str, Any]) -> str:
        return "\n".join(f"{name}: {json.dumps(value)}" for name, value in arguments.items())

    configs = "".join(f'    "{k}": {json.dumps(v)},\n' for k, v in report["hybrid_configs"].items())
    return {
        "PaddleFormers' trainer arguments": yaml(report["trainer_arguments"]),
        "PaddleFormers' model arguments": yaml(report["model_arguments"]),
        "Fleet": f"strategy.hybrid_configs = {{\n{configs}}}",
    }


def render(report: Report) -> Iterator[RenderableType]:
    yield Text(shell.escape(heading(report)), "bold")
    if "error" in report:
        yield Text(report["error"], "bold red")
        return
    best = report["estimates"][0]
    yield Text(f"Best: {best['name']}", "bold green")
    for warning in best["warnings"]:
        yield Text(f"Warning: {warning}", "bold red")
    yield "".join(f"{name}: {value} ({detail})\n" for name, value, detail in totals(report))
    yield f"Why: {report['why']}\n"
    yield shell.table(
        f"The fastest of {report['fitting']:,} layouts that fit, by how they divide the devices",
        ["layout", ">step", ">memory", ">MFU"],
        (
            [
                x["name"],
                units.seconds(x["seconds"]),
                gigabytes(x["memory_bytes"]),
                f"{x['mfu']:.1%}",
            ]
            for x in report["estimates"]
        ),
    )
    if report["alternatives"]:
        yield Text("What ruled out the alternatives", "bold")
        rows = report["alternatives"]
        yield "".join(f"  {x['alternative']}: {x['name']} {x['verdict']}\n" for x in rows)
    yield Text("Assumptions", "bold")
    yield "".join(f"  {sentence}\n" for sentence in assumptions(report))
    for title, text in settings(report).items():
        yield Text(f"# {title}", "bold")
        yield f"{text}\n"
