"""A finding, and what the searches for findings share."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from step_timer._analysis import lines
from step_timer._analysis.job import Job, Rank
from step_timer._analysis.lines import Charge
from step_timer._analysis.logs import Array
from step_timer._events.stack import Frame
from step_timer._wording import place

MIN_SECONDS, MIN_SHARE = 0.5, 0.05
"""Every finding costs at least this much, and this share of the training time after warm-up."""
_SOLE_RANK_SHARE = 0.8
"""A finding names a rank that has this share of the time on all ranks."""
_SHARE_LINES = ("stall", "slowdown", "straggler", "imbalance", "hotspot")
"""These can be about the same seconds of a line. The other kinds have phases of their own."""
_MOSTLY, _PARTLY = 0.5, 0.2


@dataclass(kw_only=True)
class Finding:
    kind: str
    seconds: float
    phase: str
    summary: str
    advice: str
    rank: int | None = None
    where: Mapping[Frame, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    is_in_training: bool = True


class Search:
    def __init__(self, job: Job) -> None:
        self.job, self.found = job, list[Finding]()
        self.claimed: lines.Seconds = defaultdict(float)
        """By line, the seconds that belong to a finding."""
        step_seconds = sum(job.training().values(), np.zeros(job.length + 1))
        self.clock = np.cumsum(step_seconds)
        self.training = float(step_seconds[job.steady].sum())
        self.steps = job.steady[np.isfinite(job.work[job.steady])]
        self.parts = {name: column[self.steps] for name, column in job.work_by_phase.items()}
        """By phase, the work in each of `steps` that no finding has explained."""
        self.stalled: Array = np.empty(0, np.intp)
        """The steps that belong to a stall."""

    def add(self, *searches: Iterable[Finding]) -> None:
        for finding in (finding for search in searches for finding in search):
            self.found.append(finding)
            if finding.kind in _SHARE_LINES and finding.is_in_training:
                for frame, seconds in finding.where.items():
                    self.claimed[frame] += seconds

    def of_kind(self, kind: str) -> list[Finding]:
        return [finding for finding in self.found if finding.kind == kind]

    def is_significant(self, seconds: float, share: float = MIN_SHARE) -> bool:
        return seconds >= max(MIN_SECONDS, share * self.training)

    def sole_rank(self, seconds_by_rank: list[float]) -> int | None:
        """Return the one rank of several that has nearly all of some time, if any."""
        most = max(seconds_by_rank)
        is_alone = len(seconds_by_rank) > 1 and most > _SOLE_RANK_SHARE * sum(seconds_by_rank)
        return self.job.ranks[seconds_by_rank.index(most)].log.rank if is_alone else None

    def lines_of(self, is_chosen: Callable[[Charge], bool], seconds: float) -> lines.Seconds:
        """Divide a finding's seconds among the chosen lines of all ranks."""
        charges = (each for rank in self.job.ranks for each in rank.charges if is_chosen(each))
        return lines.fit(lines.by_line(charges), seconds)

    def lines_in_steps(self, rank: Rank, *step_sets: Array) -> list[list[Charge]]:
        """Read a rank's log again, and return its charges in each set of steps."""
        if not rank.charges:
            return [[] for _ in step_sets]
        line, contents = self.job.load(rank.log)
        return [lines.charge(line, contents, np.isin(line.step_of, steps)) for steps in step_sets]


def largest(seconds: Mapping[Any, Any]) -> Any:
    return max(seconds, key=seconds.__getitem__)


def pointer(where: Mapping[Frame, float], seconds: float) -> str:
    """Return a sentence, with a space before it, that names the largest line if it stands out."""
    if not where or where[frame := largest(where)] < _PARTLY * seconds:
        return ""
    amount = "Most of it" if where[frame] >= _MOSTLY * seconds else "The largest part"
    return f" {amount} is at {place(frame)}."
