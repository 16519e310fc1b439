"""Splits one step into several calls, each of which sees only some of the parameters."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torch_optim_patch import _private
from torch_optim_patch._sharding.groups import nested_optimizers, param_positions


@contextmanager
def in_parts(
    optimizer: Any, step: Callable[[], Any], *, rewinds: bool
) -> Iterator[Callable[[Collection[Tensor]], None]]:
    """Yield a function that calls `step` while the groups hold only the given parameters.

    With `rewinds`, each call starts from the same optimizer-wide state. A counter of steps then
    advances once, however many calls there are.
    """
    positions = param_positions(optimizer)
    groups = [group["params"] for group in optimizer.param_groups]
    members = [list(group) for group in groups]
    start = _Snapshot(optimizer) if rewinds else None

    def run(params: Collection[Tensor]) -> None:
        for group in groups:
            group.clear()
        for param in sorted(params, key=positions.__getitem__):
            groups[positions[param][0]].append(param)
        if start:
            start.restore()
        step()

    try:
        yield run
    finally:
        for group, params in zip(groups, members, strict=True):
            group[:] = params


class _Snapshot:
    """The optimizer-wide state: attributes, groups' options, and the containers within them."""

    def __init__(self, optimizer: Any) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._scalars: list[tuple[Tensor, Tensor]] = []
        self._seen = {id(group["params"]) for group in optimizer.param_groups}
        for holder in nested_optimizers(optimizer):
            attributes = vars(holder)
            tables = [v for k, v in attributes.items() if k.startswith(_private.HOOK_TABLES)]
            self._seen.update(map(id, tables))
            self._record(attributes)

    def _record(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        children: Any = ()
        if isinstance(value, dict):
            # What is keyed by a parameter belongs to one part, and is kept.
            shared = {key: item for key, item in value.items() if not isinstance(key, Tensor)}
            self._containers.append((value, shared))
            children = shared.values()
        elif isinstance(value, list | set | deque):
            children = list(value)
            self._containers.append((value, children))
        elif isinstance(value, tuple):
            children = value
        elif type(value) is Tensor and value.numel() == 1:
            self._scalars.append((value, value.detach().clone()))
        for child in children:
            self._record(child)

    @torch.no_grad()
    def restore(self) -> None:
        for container, items in self._containers:
            if isinstance(container, dict):
                for key in [k for k in container if not isinstance(k, Tensor) and k not in items]:
                    del container[key]
                container.update(items)
            else:
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(items)
        for scalar, value in self._scalars:
            scalar.copy_(value)
