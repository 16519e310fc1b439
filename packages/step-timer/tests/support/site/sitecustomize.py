"""With this folder on PYTHONPATH, every rank under `step-timer run` uses the simulated clock."""

import json
import os
import sys
from pathlib import Path

if settings := os.environ.get("STEP_TIMER"):
    sys.path.append(str(Path(__file__).parents[1]))
    import clock

    sys.path.pop()
    clock.install(json.loads(settings)["launched"], has_ranks=True)
