class CommError(RuntimeError):
    """A collective failed. The message names the cause, and the rank where that is known."""
