"""Finds what cost a run time, how much, and on which lines.

Each second belongs to one finding. The specific searches run first, and each claims the lines that
it explains. What is left of the user's own code then makes the hotspots.
"""

from typing import Any

from step_timer._analysis import lines
from step_timer._analysis.findings import code, phases, ranks, trends, whole_job
from step_timer._analysis.findings.base import Finding, Search
from step_timer._analysis.job import Job


def find(job: Job, wall: float, training: float) -> list[dict[str, Any]]:
    """Return the report's findings: a hang first, and then the largest first."""
    search = Search(job)
    search.add(whole_job.hang(search), whole_job.restart(search))
    search.add(code.slow_start_or_end(search))
    if len(job.steady):
        search.add(trends.stall(search))
        search.add(ranks.straggling(search))
        search.add(phases.input_waits(search), phases.interruptions(search))
        search.add(trends.slow_down(search))
        search.add(ranks.imbalance(search), ranks.communication(search))
        search.add(code.hotspots(search))
        search.add(code.unexplained(search))
        search.add(whole_job.padding(search), whole_job.memory_growth(search))
    found = sorted(search.found, key=lambda finding: (finding.kind != "hang", -finding.seconds))
    return [_as_dict(finding, wall, training) for finding in found]


def _as_dict(finding: Finding, wall: float, training: float) -> dict[str, Any]:
    return {
        "kind": finding.kind,
        "seconds": float(finding.seconds),
        "phase": finding.phase,
        "summary": finding.summary,
        "advice": finding.advice,
        "rank": finding.rank,
        "where": lines.listed(finding.where),
        "details": finding.details,
        "share": finding.seconds / wall if wall else 0.0,
        "training_share": (
            min(finding.seconds / training, 1.0) if training and finding.is_in_training else None
        ),
    }
