"""The phases that mean something to a report. A `Recorder` takes any other name too."""

STARTUP, WARMUP, COMPILE, SHUTDOWN = "startup", "warmup", "compile", "shutdown"
FETCH, FORWARD, BACKWARD, OPTIMIZER = "fetch", "forward", "backward", "optimizer"
EVALUATION, CHECKPOINT, GC, OTHER = "evaluation", "checkpoint", "gc", "other"

BACKWARD_WAIT = "backward.wait"
"""The end of a backward pass, where DDP waits for the other ranks. It is reported as backward."""

UNRECORDED = "unrecorded"
"""The time of the lines that a log has lost."""

STANDARD = (
    *(STARTUP, WARMUP, COMPILE, FETCH, FORWARD, BACKWARD, OPTIMIZER),
    *(EVALUATION, CHECKPOINT, GC, OTHER, SHUTDOWN),
)
