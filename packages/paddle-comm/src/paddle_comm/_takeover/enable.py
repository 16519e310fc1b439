"""The entry point that turns the backend on."""

import os

import paddle.distributed as dist

from paddle_comm._backends import bridge
from paddle_comm._takeover import groups, shims


def enable(timeout: float | None = None) -> None:
    """Make paddle-comm the backend of every CPU process group that Paddle creates from now on.

    Call it on every rank, before `init_parallel_env` or `fleet.init`. `paddle-comm run` calls it
    for you. A second call changes only the timeout of later groups.

    With a GPU build of Paddle it does nothing, and the groups stay NCCL's.

    Args:
        timeout: The seconds to wait for a rank, in a collective or while creating a group. The
            default is Paddle's `PADDLE_PG_TIMEOUT`, which is 30 minutes.

    Raises:
        RuntimeError: Paddle has already created its groups, or this build of Paddle is not the one
            that paddle-comm's bridge was built for. Nothing has changed, and `Communicator` works.
        ValueError: `timeout` is not positive.

    Example:
        ```python
        import paddle
        import paddle.distributed as dist
        import paddle_comm

        paddle_comm.enable()
        dist.init_parallel_env()  # on two ranks
        parts = []
        dist.alltoall(parts, [paddle.to_tensor([dist.get_rank()])] * 2)  # gloo has no all-to-all
        print([part.item() for part in parts])  # [0, 1]
        ```
    """
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    backend = os.environ.get("PADDLE_DISTRI_BACKEND", "auto")
    if bridge.has_accelerator_support() and backend != "gloo":
        return
    if not groups.is_installed():
        if reason := bridge.why_unavailable():
            raise RuntimeError(f"paddle-comm cannot be Paddle's backend: {reason}.")
        if dist.is_initialized():
            raise RuntimeError(
                "paddle_comm.enable() was called too late: Paddle has already created its process "
                "groups on gloo. Call it before init_parallel_env() or fleet.init()."
            )
        if backend == "auto":  # Paddle would take an older path, which has no process groups.
            os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
        groups.install()
        shims.install()
    if timeout is not None:
        groups.set_timeout(timeout)
