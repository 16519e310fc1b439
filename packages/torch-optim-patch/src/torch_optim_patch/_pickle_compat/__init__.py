"""Keeps pickles from version 0.1.0 loading, by providing the module paths that they name.

This folder is on the package's `__path__`, so `_blocks.py` imports as `torch_optim_patch._blocks`.
State dicts, checkpoints and most pickled optimizers name nothing from this package. An optimizer
whose `__getstate__` returns all of its attributes also pickled the patch's caches.
"""


class DiscardedCache:
    """Accepts any pickled object and keeps nothing of it. `_Patch` rebuilds its caches."""

    def __new__(cls, *_: object) -> "DiscardedCache":
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass
