"""Tell where training time goes, in PyTorch or Paddle. Importing loads neither, nor NumPy.

`auto` times an unedited program, and `Recorder` times phases that you mark yourself. Both write
logs, which `report` turns into findings. `StepTimer` is a separate timer that synchronizes.
"""

import os
from typing import Any

from step_timer._auto import auto
from step_timer._blocking import StepTimer
from step_timer._errors import LogError, MissingMarkError
from step_timer._events.clocks import Clock
from step_timer._recorder import Recorder, flush_all

__all__ = ["Clock", "LogError", "MissingMarkError", "Recorder", "StepTimer", "auto", "report"]

# Pickles written by version 0.1.0 name modules that have since moved.
__path__.append(os.path.join(__path__[0], "_pickle_compat"))  # noqa: PTH118 (pathlib is slow to import)


def report(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """Analyze the latest run in a folder of logs. The run may be live, finished or killed.

    Args:
        folder: The folder that was given to `auto`, `Recorder` or `step-timer run --out`, or the
            path of one log.

    Returns:
        The data that `step-timer report --json` prints. `findings` lists what cost the run time,
        largest first, each with its lines in `where`. `hotspots` lists the lines on which training
        spent its time, and `phases` accounts for all of the wall time. Missing ranks and damaged
        lines are listed in `warnings`.

    Raises:
        LogError: The folder cannot be read, or holds no readable log.

    Example:
        ```python
        import step_timer

        with step_timer.Recorder("logs") as recorder:
            for _ in range(5):
                recorder.mark("forward")
                recorder.step(tokens=100)
        report = step_timer.report("logs")
        print(report["steps"], report["rates"]["tokens"]["total"])  # 5 500.0
        ```
    """
    from step_timer._analysis import job, summary  # loads NumPy
    from step_timer._runs import selection

    flush_all()
    return summary.summarize(job.aggregate(selection.find(folder)))
