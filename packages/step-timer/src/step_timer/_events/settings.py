"""The settings that `run` and `auto` pass on to every process of a job, in the environment."""

import os
from typing import NamedTuple

from step_timer._events.flops import Flops

VARIABLE = "STEP_TIMER"
OWNER_VARIABLE = "STEP_TIMER_OWNER"
"""It holds the rank and the log of the nearest ancestor that may train."""
HANG_SECONDS = 10.0


class Settings(NamedTuple):
    out: str | None = None
    flops: Flops = Flops()
    launched: float | None = None
    job: str | None = None
    """It tells this job's logs from those of others in the same folder."""
    job_file: str | None = None
    """The file that `run` keeps, if it supervises the job."""
    hang_after: float = HANG_SECONDS

    @classmethod
    def inherited(cls) -> "Settings":
        if not (text := os.environ.get(VARIABLE)):
            return cls()
        import json  # slow to import

        given = {key: value for key, value in json.loads(text).items() if key in cls._fields}
        return cls(**given)._replace(flops=Flops(*given.get("flops", ())))

    def encode(self) -> str:
        import json

        return json.dumps(self._asdict())


def new_job() -> str:
    return os.urandom(4).hex()
