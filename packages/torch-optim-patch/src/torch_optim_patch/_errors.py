class OptimizerStateError(RuntimeError):
    """An optimizer's state cannot be saved or restored correctly."""


def needs_gather_error(optimizer: object, reason: str) -> OptimizerStateError:
    return OptimizerStateError(
        f"{type(optimizer).__name__} {reason}, so it could step wrongly on shards. Use "
        "patch(optimizer, gather=True), which steps on whole tensors, or register an adapter."
    )
