"""Gives each sharded parameter to one rank of its mesh, and groups the parameters into buckets."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from heapq import heapify, heapreplace
from itertools import product, zip_longest
from math import prod
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from torch_optim_patch._sharding.ranks import Coordinate, Ranks

_ELEMENT_COST = 32  # the element-wise work on one element, in multiplications of a matrix product


def step_cost(shape: Sequence[int]) -> int:
    """Estimate a step's work as that of matrix products, such as Muon's, plus element-wise work."""
    if len(shape) < 2:
        shorter_side = 0
    elif len(shape) <= 3:  # a matrix, or a stack of them
        shorter_side = min(shape[-2:])
    else:  # a convolution's filters
        shorter_side = min(shape[0], prod(shape[1:]))
    return prod(shape) * (shorter_side + _ELEMENT_COST)


class Owners:
    """The owner of each sharded parameter. Every rank computes the same ones from the shapes."""

    def __init__(self) -> None:
        self._owners: dict[Tensor, Coordinate] = {}
        self._mine: set[Tensor] = set()

    def assign(self, params: Iterable[Tensor]) -> None:
        """Give each new parameter, the costliest first, to the rank that has the least work.

        A parameter keeps its owner, which may hold its state.
        """
        earlier, self._owners, self._mine = self._owners, {}, set()
        for mesh, members in _by_mesh(params).items():
            loads = dict.fromkeys(product(*map(range, mesh.shape)), 0)
            for param in filter(earlier.__contains__, members):
                self._owners[param] = earlier[param]
                loads[earlier[param]] += step_cost(param.shape) * param.requires_grad
            heap = [(load, coordinate) for coordinate, load in loads.items()]
            heapify(heap)
            new = [param for param in members if param not in earlier]
            # Frozen parameters go last, so that they do not unbalance the others.
            for param in sorted(new, key=lambda p: (not p.requires_grad, -step_cost(p.shape))):
                load, self._owners[param] = heap[0]
                heapreplace(heap, (load + step_cost(param.shape), self._owners[param]))
            here = Ranks.of(members[0]).coordinate
            self._mine.update(param for param in members if self._owners[param] == here)

    def of(self, param: Tensor) -> Coordinate:
        return self._owners[param]

    def is_elsewhere(self, param: Tensor) -> bool:
        """Return whether another rank owns the parameter. No rank owns one that is not sharded."""
        return param in self._owners and param not in self._mine

    def buckets(self, params: Iterable[Tensor], limit: int) -> Iterator[list[Tensor]]:
        """Group the sharded parameters, so that each owner has up to `limit` bytes in a bucket.

        A larger parameter is its owner's only one. The owners work on a bucket at the same time, so
        their costliest parameters go together.
        """
        for members in _by_mesh(params).values():
            shares: dict[Coordinate, list[list[Tensor]]] = defaultdict(list)
            room: dict[Coordinate, int] = defaultdict(int)
            for param in sorted(members, key=lambda p: -step_cost(p.shape)):
                owner, size = self._owners[param], param.numel() * param.element_size()
                if size > room[owner] or not shares[owner]:
                    shares[owner].append([])
                    room[owner] = limit
                shares[owner][-1].append(param)
                room[owner] -= size
            for turn in zip_longest(*shares.values()):
                yield [param for share in turn if share for param in share]


def _by_mesh(params: Iterable[Tensor]) -> dict[Any, list[Tensor]]:
    members: dict[Any, list[Tensor]] = defaultdict(list)
    for param in params:
        if isinstance(param, DTensor):
            members[param.device_mesh].append(param)
    return dict(members)
