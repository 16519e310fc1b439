"""The phase names that a report recognizes. A `Recorder` also accepts any other name."""

STARTUP, WARMUP, COMPILE, SHUTDOWN = "startup", "warmup", "compile", "shutdown"
FETCH, FORWARD, BACKWARD, OPTIMIZER = "fetch", "forward", "backward", "optimizer"
EVALUATION, CHECKPOINT, GC, OTHER = "evaluation", "checkpoint", "gc", "other"

GENERATION = "generation"
"""Calls of the model without gradients that produce training data, such as rollouts."""
IDLE = "idle"
"""The time at an interactive prompt, or between a notebook's cells."""
HANG = "hang"
"""A stop from which the job did not recover."""
EARLIER_ATTEMPTS = "earlier_attempts"
"""The time from the launch to the last restart."""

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
