"""Python runs this at start-up if its folder is on PYTHONPATH. That may be any Python version."""

import os
import sys


def _start_timing() -> None:
    if sys.version_info < (3, 11) or "STEP_TIMER" not in os.environ:
        return
    try:
        from importlib.util import find_spec

        if find_spec("step_timer"):  # a tool in another environment is left alone
            import step_timer

            step_timer.auto()
    except Exception as error:
        print(f"step-timer: cannot start ({error!r}). The program goes on.", file=sys.stderr)


def _run_shadowed_sitecustomize() -> None:
    """Run the environment's own `sitecustomize`, which this file hides."""
    here = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [path for path in sys.path if path != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


try:
    _run_shadowed_sitecustomize()
finally:
    _start_timing()
