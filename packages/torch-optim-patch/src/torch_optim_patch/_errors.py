class OptimizerStateError(RuntimeError):
    """An optimizer's state cannot be saved or restored correctly."""
