"""Keeps a forked child from destroying its parent's device objects.

The destructors of CUDA events, pinned memory and NIXL agents call a driver, which does not survive
a fork. A DataLoader's worker would abort when its garbage collector reached one.
"""

import ctypes
import os
import weakref

_owners: weakref.WeakSet[object] = weakref.WeakSet()


def keep_in_children(owner: object) -> None:
    """Never free this object, or what it refers to, in a child that is forked while it is alive."""
    _owners.add(owner)


def _leak_owners() -> None:
    for owner in _owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # a global would be cleared at exit


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_owners)
