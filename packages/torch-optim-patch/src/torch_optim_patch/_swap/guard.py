"""Keeps an optimizer's own code, and only that, from being silently wrong on DTensors."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from torch_optim_patch._sharding.shard import full_tensor, local_tensor

_active = threading.local()


class DTensorGuard(TorchFunctionMode):
    """Guards against the ways in which code for plain tensors is silently wrong on DTensors.

    Reading a number would return only this rank's part of it, so the guard reads the full tensor.
    Assigning to `data` would do nothing, and `data_ptr` would give a kernel a null pointer, so the
    guard raises for those.

    Args:
        refusal: Builds the error from what the code did.
    """

    _READS = frozenset({"item", "tolist", "__bool__", "__float__", "__int__", "is_nonzero"})

    _SET_DATA: Any = Tensor.data.__set__  # type: ignore[attr-defined]

    def __init__(self, refusal: Callable[[str], Exception]) -> None:
        super().__init__()
        self._refusal = refusal

    def __enter__(self) -> "DTensorGuard":
        self._outer, _active.guard = getattr(_active, "guard", None), self
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        _active.guard = self._outer
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == self._SET_DATA and isinstance(args[0], DTensor):
            old, new = (local_tensor(tensor).untyped_storage() for tensor in args)
            if old is not new:  # `p.data -= update` keeps the storage
                raise self._refusal("assigns to a tensor's data")
        if func is Tensor.data_ptr and isinstance(args[0], DTensor):
            raise self._refusal("takes a tensor's address")
        if func is Tensor.__deepcopy__ and isinstance(args[0], DTensor):
            # Older releases of torch ask for its address first, which a dry run forbids.
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        if getattr(func, "__name__", None) in self._READS and isinstance(args[0], DTensor):
            return func(full_tensor(args[0]))
        return func(*args, **(kwargs or {}))


@contextmanager
def unguarded() -> Iterator[None]:
    """Lift the guard for code that is not the optimizer's own: a closure, or an inner optimizer."""
    if (guard := getattr(_active, "guard", None)) is None:
        yield
        return
    guard.__exit__(None, None, None)
    try:
        yield
    finally:
        guard.__enter__()
