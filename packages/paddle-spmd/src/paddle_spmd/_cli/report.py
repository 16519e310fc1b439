"""What `explain`, `check` and `plan` say of a plan: as one JSON object, and in the terminal."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from math import fsum
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from paddle_spmd._cli import shardings_file, shell, units
from paddle_spmd._cli.grouping import Row, fold
from paddle_spmd._graph import Value
from paddle_spmd._planning.annotations import resolve_annotations
from paddle_spmd._planning.check import OUTCOMES, check, graphs_that_may_run
from paddle_spmd._planning.plan import Plan
from paddle_spmd._planning.propagate import Evaluation
from paddle_spmd._planning.results import Collective
from paddle_spmd._planning.schedule import Schedule

Report = dict[str, Any]

TOP_LAYER = "(model)"


def summarize(plan: Plan, model: str) -> Report:
    """Build the report. Repeated layers share a row, whose `seconds` cover all of them."""
    collectives = fold(map(_collective_row, plan.collectives), ["seconds"])
    graph = graphs_that_may_run(plan.graph, plan.cluster)[0]
    sources = resolve_annotations(graph, plan.mesh, plan.shardings)
    run = Evaluation(Schedule(graph, plan.mesh), sources, plan.cluster, dynamic=plan.dynamic)
    return {
        "model": model,
        "fits": plan.fits,
        "device_memory_bytes": plan.cluster.memory_bytes,
        "mesh": dict(plan.mesh),
        "training": plan.graph.training,
        "mode": "dynamic" if plan.dynamic else "static",
        "seconds": plan.seconds,
        "communication_seconds": run.exposed_seconds,
        "memory_bytes": plan.memory_bytes,
        "memory": plan.memory._asdict(),
        "shardings": shardings_file.folded(plan.shardings),
        "collectives": sorted(collectives, key=lambda row: -row["seconds"]),
        "hazards": sorted(
            fold(map(asdict, check(plan))), key=lambda row: [*OUTCOMES].index(row["kind"])
        ),
        "unknown_ops": plan.unknown_ops,
        "assumptions": list(plan.assumptions),
        "layers": fold(_layers(plan, run), ["compute_seconds", "communication_seconds"]),
    }


def _collective_row(collective: Collective) -> Row:
    """A report counts only the time that a collective adds to the step."""
    row = asdict(collective)
    row["seconds"] = row.pop("exposed_seconds")
    return row


def _layers(plan: Plan, run: Evaluation) -> Iterator[Row]:
    """Yield a row for each layer, with only its own ops' costs, in the order of finishing."""
    graph, schedule = run.schedule.graph, run.schedule

    def tensor(name: str, value: Value) -> Row:
        sharding = run.sharding_of(value)
        partial = sorted(axis for axis, _ in sharding.partial)
        return {"name": name, "shape": value.shape, "dims": sharding.dims, "partial": partial}

    compute: dict[str, float] = defaultdict(float)
    outputs: dict[str, Value] = {}
    for step, cost in zip(schedule.steps, run.costs, strict=True):
        compute[step.op.layer] += cost.compute_seconds
        if step.results and not step.op.backward and schedule.analysis.is_distributed(step):
            outputs.pop(step.op.layer, None)
            outputs[step.op.layer] = step.results[0]
    if graph.outputs:
        outputs[""] = graph.outputs[0]
    weights = defaultdict(list)
    for name in graph.parameters:
        owner, _, own = name.rpartition(".")
        weights[owner].append(tensor(own, graph.sources[name]))
    collectives = defaultdict(list)
    for collective in plan.collectives:
        collectives[collective.layer].append(collective)
    for layer in {**outputs, **compute, **weights, **collectives}:
        kinds = Counter(
            (collective.kind, collective.axis, collective.phase)
            for collective in collectives[layer]
        )
        yield {
            "layer": layer,
            "weights": weights[layer],
            "output": tensor("output", outputs[layer]) if layer in outputs else None,
            "collectives": [
                {"kind": kind, "axis": axis, "phase": phase, "count": count}
                for (kind, axis, phase), count in kinds.items()
            ],
            "compute_seconds": compute[layer],
            "communication_seconds": fsum(item.exposed_seconds for item in collectives[layer]),
        }


def heading(report: Report) -> str:
    mesh = ",".join(f"{axis}={size}" for axis, size in report["mesh"].items())
    step = "a training step" if report["training"] else "the forward pass"
    return f"{report['model']} on {mesh}: {step}, in {report['mode']} mode"


def overflow(report: Report) -> str | None:
    """Return the sentence that comes first if the plan exceeds its devices' memory."""
    if report["fits"]:
        return None
    needed, limit = (units.size(report[key]) for key in ("memory_bytes", "device_memory_bytes"))
    return f"The plan does not fit: it needs {needed} a device, and a device has {limit}."


def totals(report: Report) -> Iterator[tuple[str, str, str]]:
    """Yield each headline figure's name, value and detail."""
    share = report["communication_seconds"] / (report["seconds"] or 1)
    count = sum(row["count"] for row in report["collectives"])
    in_collectives = f"{share:.0%} in {_counted(count, 'collective')}"
    yield "Modelled time", units.seconds(report["seconds"]), in_collectives
    parts = (f"{name} {units.size(size)}" for name, size in report["memory"].items() if size)
    yield "Memory a device", units.size(report["memory_bytes"]), ", ".join(parts)


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def verdict(report: Report) -> str:
    count = sum(row["count"] for row in report["hazards"])
    found = f"{_counted(count, 'hazard')}." if count else "No known hazard."
    unknown = shell.escape(", ".join(report["unknown_ops"]))
    return f"{found} These ops cannot be modelled or checked: {unknown}." if unknown else found


def outcome(hazard: Row) -> str:
    result = OUTCOMES[hazard["kind"]]
    mode = f" in {hazard['modes'][0]} mode" if len(hazard["modes"]) == 1 else ""
    return f"{hazard['op']} {result}{mode}"


def render_hazards(report: Report) -> Iterator[RenderableType]:
    yield from _overflow(report)
    yield from _findings(report)


def render_costs(report: Report, top: int) -> Iterator[RenderableType]:
    yield from _overflow(report)
    yield from _costs(report, top)


def _overflow(report: Report) -> Iterator[RenderableType]:
    if sentence := overflow(report):
        yield Text(sentence, "bold red")


def _findings(report: Report) -> Iterator[RenderableType]:
    yield "Assumptions\n" + "".join(f"  {shell.escape(text)}\n" for text in report["assumptions"])
    for hazard in report["hazards"]:
        yield Text(shell.escape(f"{hazard['layer'] or TOP_LAYER}: {outcome(hazard)}"), "bold red")
        yield f"  Cause: {hazard['reason']}.\n  Fix: {hazard['fix']}\n"
    yield verdict(report)


def _costs(report: Report, top: int) -> Iterator[RenderableType]:
    yield Text(shell.escape(heading(report)), "bold")
    yield "".join(f"{name}: {value} ({detail})\n" for name, value, detail in totals(report))
    rows, rest = report["collectives"][:top], report["collectives"][top:]
    reasons = list(dict.fromkeys(row["reason"] for row in rows))
    if rows:
        yield shell.table(
            "Collectives, the costliest first",
            ["layer", "collective", "phase", ">each rank", ">time", ">why"],
            (
                [
                    shell.escape(row["layer"] or TOP_LAYER),
                    shell.escape(f"{row['kind']} {row['axis']}"),
                    row["phase"],
                    f"{row['count']} x {units.size(row['bytes'])}",
                    units.seconds(row["seconds"]),
                    reasons.index(row["reason"]) + 1,
                ]
                for row in rows
            ),
        )
        numbered = enumerate(map(shell.escape, reasons), 1)
        yield "".join(f"  {number}: {reason}\n" for number, reason in numbered)
    if rest:
        seconds = units.seconds(sum(row["seconds"] for row in rest))
        yield f"{len(rest)} more rows take {seconds}. Raise --top to see them.\n"
    yield from _findings(report)


def render_plan(report: Report, top: int) -> Iterator[RenderableType]:
    yield from _overflow(report)
    yield Text("Shardings, as --shardings takes them. All else is replicated.", "bold")
    yield "".join(f"{line}\n" for line in shardings_file.lines(report["shardings"]))
    yield from _costs(report, top)


def render_failure(failure: Report) -> Iterator[RenderableType]:
    least = failure["least_memory_bytes"]
    if least:
        yield Text(f"It needs {units.size(least)} a device", "bold red")
    else:
        yield Text(
            "No plan is safe" if "hazard" in failure["error"] else "No plan fits", "bold red"
        )
    yield failure["error"]
