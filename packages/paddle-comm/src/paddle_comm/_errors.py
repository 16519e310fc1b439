"""The package's exception. The C++ binding imports it from this module by name."""


class CommError(RuntimeError):
    """A collective failed. The message names the cause, and the rank where that is known.

    After a failed collective, the communicator raises the same cause from every later call.

    Example:
        ```python
        import paddle
        import paddle_comm

        paddle.distributed.init_parallel_env()
        with paddle_comm.Communicator() as communicator:
            try:
                communicator.all_reduce(paddle.ones([communicator.rank + 1]))
            except paddle_comm.CommError as error:
                print(error)  # the ranks disagree: rank 0 called all_reduce on float32[1], ...
        ```
    """
