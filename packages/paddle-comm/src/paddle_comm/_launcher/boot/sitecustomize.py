"""Python runs this at start-up, since `paddle-comm run` puts its folder first on PYTHONPATH.

The ranks' children inherit that, and may be any Python in any environment.
"""

import os
import sys


def _run_hidden_sitecustomize() -> None:
    """Leave the search path, and run the `sitecustomize` that this file hides, if there is one."""
    sys.path.remove(os.path.dirname(__file__))  # noqa: PTH120
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


def _start() -> None:
    try:
        from paddle_comm._launcher import rank
    except Exception as error:
        if "PADDLE_COMM_REPORTS" in os.environ:  # Python would go on, and the rank would use gloo.
            print("paddle-comm run: a rank cannot import paddle_comm:", error, file=sys.stderr)
            os._exit(2)
    else:
        rank.start()


try:
    _run_hidden_sitecustomize()
finally:
    _start()
