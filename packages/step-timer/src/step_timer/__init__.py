"""Tell where training time goes, in PyTorch or Paddle. Importing loads neither."""

import os
from typing import Any

from step_timer._auto import auto
from step_timer._blocking import StepTimer
from step_timer._errors import LogError, MissingMarkError
from step_timer._events.clocks import Clock
from step_timer._recorder import Recorder

__all__ = ["Clock", "LogError", "MissingMarkError", "Recorder", "StepTimer", "auto", "report"]

# Pickles written by version 0.1.0 name modules that have since moved.
__path__.append(os.path.join(__path__[0], "_pickle_compat"))  # noqa: PTH118 (pathlib is slow to import)


def report(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """What `step-timer report --json` prints. Raises `LogError` if no log there can be read."""
    from step_timer._analysis import job, logs, summary  # loads NumPy

    return summary.summarize(job.aggregate(logs.find(folder)))
