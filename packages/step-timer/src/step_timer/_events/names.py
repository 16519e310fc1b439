"""The phase names that a report recognizes. A `Recorder` also accepts any other name."""

STARTUP, WARMUP, COMPILE, SHUTDOWN = "startup", "warmup", "compile", "shutdown"
FETCH, FORWARD, BACKWARD, OPTIMIZER = "fetch", "forward", "backward", "optimizer"
EVALUATION, CHECKPOINT, GC, OTHER = "evaluation", "checkpoint", "gc", "other"

BACKWARD_WAIT = "backward.wait"
"""The end of a backward pass, where DDP waits for the other ranks. It is reported as backward."""

UNRECORDED = "unrecorded"
"""The time covered by lines that are missing from a log."""

STANDARD = (
    STARTUP,
    WARMUP,
    COMPILE,
    FETCH,
    FORWARD,
    BACKWARD,
    OPTIMIZER,
    EVALUATION,
    CHECKPOINT,
    GC,
    OTHER,
    SHUTDOWN,
)
"""In the order in which a report lists them."""
