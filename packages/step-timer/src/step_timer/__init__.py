"""Tell where training time goes, in PyTorch or Paddle. Importing loads neither."""

import os
from typing import Any

from step_timer._auto import auto
from step_timer._blocking import StepTimer
from step_timer._errors import LogError
from step_timer._events.clocks import Clock
from step_timer._phases import MissingMarkError
from step_timer._recorder import Recorder

__all__ = ["Clock", "LogError", "MissingMarkError", "Recorder", "StepTimer", "auto", "report"]


def report(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """What `step-timer report --json` prints. Raises `LogError` if no log there can be read."""
    from step_timer._analysis import job, logs, summary  # loads NumPy

    return summary.summarize(job.fold(logs.find(folder)))
