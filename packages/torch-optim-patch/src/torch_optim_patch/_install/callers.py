"""The only questions that the patch asks about its callers. Neither depends on a frame's depth."""

import inspect
import re
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.optim import Optimizer

_STATE_METHODS = "state_dict", "load_state_dict"
_OWN_MODULES = {
    f"torch_optim_patch.{name}"
    for name in ("_install.methods", "_install.hooks", "_checkpoint.checkpointer")
}
_IN_TRAINING = re.compile(r"on_(train|epoch|step|substep|pre_optimizer|before_optimizer)(_\w+)?")


def wrappers_state_method(optimizer: Any) -> str | None:
    """Return the name of another optimizer's state method, if that is reading this one's state.

    A wrapper offers no hook for that, and may not be known to the patch at all. The search ends at
    the patch's own methods and hooks, since those read the real state.
    """
    for frame in _frames():
        code = frame.f_code
        if code.co_name in _STATE_METHODS and code.co_argcount:
            caller = frame.f_locals.get(code.co_varnames[0])
            if isinstance(caller, Optimizer) and caller is not optimizer:
                return code.co_name
        if frame.f_globals.get("__name__") in _OWN_MODULES:
            return None
    return None


def training_callback() -> str | None:
    """Return the name of a running callback that trainers call only after they have resumed."""
    names = (frame.f_code.co_name for frame in _frames())
    return next(filter(_IN_TRAINING.fullmatch, names), None)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
