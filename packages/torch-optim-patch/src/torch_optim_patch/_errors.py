"""The package's exception."""


class OptimizerStateError(RuntimeError):
    """An optimizer cannot be stepped, saved or restored correctly.

    The message names the cause and, where there is one, the remedy. When `load_state_dict` rejects
    a parameter's state, every rank raises this error, and the message names the parameter.
    """


def needs_gather_error(optimizer: object, reason: str) -> OptimizerStateError:
    """Build the error for an optimizer that is only correct on full tensors."""
    return OptimizerStateError(
        f"{type(optimizer).__name__} {reason}, so it could step wrongly on shards. Use "
        "patch(optimizer, gather=True), which steps on full tensors, or register an adapter."
    )
