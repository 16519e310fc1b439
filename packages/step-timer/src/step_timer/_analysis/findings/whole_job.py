"""Findings about the job as a whole: a hang, restarts, padding and growing memory."""

from collections.abc import Iterator
from statistics import fmean

import numpy as np

from step_timer._analysis.findings import advice
from step_timer._analysis.findings.base import Finding, Search
from step_timer._events import names as phase
from step_timer._runs import hangs
from step_timer._runs.log_ends import Log
from step_timer._wording import duration, place, size

_HEAVY_PADDING = 0.5


def hang(search: Search) -> Iterator[Finding]:
    if found := search.job.hang:
        waiting = [
            {"ranks": ranks, **(frame._asdict() if frame else {})}
            for frame, ranks in found.waiting.items()
        ]
        yield Finding(
            kind="hang",
            seconds=found.seconds,
            phase=phase.HANG,
            summary=found.summary,
            advice=found.advice,
            rank=found.culprits[0].rank if found.culprits else None,
            where=dict.fromkeys(found.stack.frames[:1], found.seconds),
            details={
                "step": found.steps,
                "ranks": [log.rank for log in found.culprits if log.rank is not None],
                "waiting": waiting,
            },
            is_in_training=False,
        )


def restart(search: Search) -> Iterator[Finding]:
    """A failure loses the time from the last checkpoint until training has started again."""
    job, attempts = search.job, search.job.run.failed_attempts
    if not attempts:
        return
    progress = [_progress(search, attempt) for attempt in attempts]
    resumed = [began for began, _, _ in progress[1:]] + [job.ranks[0].training_began]
    steps_lost, seconds = 0, 0.0
    for attempt, (began, saved, saved_steps), again in zip(
        attempts, progress, resumed, strict=True
    ):
        steps_lost += max(max(log.steps for log in attempt) - saved_steps, 0)
        seconds += max(again - (saved or began), 0)
    first = _first_to_fail(attempts[-1])
    frames = first.last_stack.frames[:1] if first.error else ()
    at = f" at {place(frames[0])}" if frames else ""
    times = "once" if len(attempts) == 1 else f"{len(attempts)} times"
    has_checkpoints = all(saved for _, saved, _ in progress)
    lost = f"{steps_lost:,} steps after the last checkpoint were lost."
    if not has_checkpoints:
        lost = f"No checkpoint was seen before a failure, so up to {steps_lost:,} steps were lost."
    yield Finding(
        kind="restart",
        seconds=seconds,
        phase=phase.EARLIER_ATTEMPTS,
        summary=(
            f"The job restarted {times}. {first.label.capitalize()} ended first, after step "
            f"{first.steps:,}{at} ({hangs.ending(first)}). {lost}"
        ),
        advice=advice.RESTART,
        rank=first.rank,
        where=dict.fromkeys(frames, seconds),
        details={"restarts": len(attempts), "steps_lost": steps_lost},
        is_in_training=False,
    )


def _first_to_fail(attempt: list[Log]) -> Log:
    """A launcher stops the other ranks with SIGTERM, and a killed log ends up to a second early."""
    failed = [log for log in attempt if log.has_failed]
    on_their_own = [log for log in failed if log.error or log.exit_status not in (None, -15)]
    return min(on_their_own or failed, key=lambda log: log.end_time)


def _progress(search: Search, attempt: list[Log]) -> tuple[float, float | None, int]:
    """Return when an attempt began to train, and the time and step of its last checkpoint."""
    log = min(attempt, key=lambda log: log.rank or 0)  # the rank that saves, if only one does
    line = search.job.load(log)[0]
    began = log.epoch + line.training_began(log.started)
    # The last interval is still open, so a checkpoint in it is unfinished.
    saves = np.flatnonzero(line.is_in([phase.CHECKPOINT])[:-1])
    if not len(saves):
        return began, None, 0
    return began, log.epoch + float(line.ends[saves[-1]]), int(line.step_of[saves[-1]])


def padding(search: Search) -> Iterator[Finding]:
    ranks = [rank for rank in search.job.ranks if {"tokens", "padded_tokens"} <= rank.counts.keys()]
    real, padded = (sum(rank.counts[n] for rank in ranks) for n in ("tokens", "padded_tokens"))
    if not padded or (share := 1 - real / padded) < _HEAVY_PADDING:
        return
    passes = phase.FORWARD, phase.BACKWARD
    compute = fmean(
        sum(rank.effective_seconds.get(name, 0) for name in passes) - (rank.collective_seconds or 0)
        for rank in ranks
    )
    taken = sum(
        found.seconds for found in search.found if found.phase in passes and found.kind == "hotspot"
    )
    seconds = share * (compute - taken)
    if search.is_significant(seconds):
        collate = ranks[0].collate
        source = f" The batches are made at {place(collate)}." if collate else ""
        yield Finding(
            kind="padding",
            seconds=seconds,
            phase=phase.FORWARD,
            summary=f"{share:.0%} of the tokens are padding, which the model computes on.{source}",
            advice=advice.PADDING,
            where={collate: seconds} if collate else {},
            details={"padding_share": share},
        )


def memory_growth(search: Search) -> Iterator[Finding]:
    """It has lost no time yet, so it comes last."""
    for kind in "host", "device":
        ranks = search.job.ranks
        rates = [
            (rank.memory[kind].growth or 0.0) if kind in rank.memory else 0.0 for rank in ranks
        ]
        if not (rate := max(rates)):
            continue
        rank = ranks[rates.index(rate)]
        sizes, hourly = rank.memory[kind].sizes, (rank.steady_rates["steps"] or 0) * 3600 * rate
        yield Finding(
            kind="memory",
            seconds=0.0,
            phase=phase.OTHER,
            summary=(
                f"The {kind}'s memory grows by {size(rate)} a step, from {size(sizes[0])} to "
                f"{size(sizes[-1])} in {duration(search.training)}. That is {size(hourly)} an hour."
            ),
            advice=advice.MEMORY[kind],
            rank=search.sole_rank(rates),
            details={"memory": kind, "bytes_per_step": rate},
        )
