class CommError(RuntimeError):
    """A collective failed. On shared memory, the message names the rank and the cause."""
