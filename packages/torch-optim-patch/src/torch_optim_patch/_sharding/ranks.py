"""Collectives on Python values and bytes, among the ranks of a mesh or of the entire job."""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from torch_optim_patch._sharding.shard import collective_device

Coordinate = tuple[int, ...]
"""A rank's position in each dimension of a mesh."""


@dataclass(frozen=True)
class Ranks:
    """This rank's process group in each dimension of a mesh, and a device that they serve.

    With no groups there is only this rank. Every method is a collective.
    """

    groups: tuple[Any, ...]
    device: torch.device

    @classmethod
    def of(cls, param: Any) -> "Ranks":
        """Return the ranks of the parameter's mesh."""
        if not isinstance(param, DTensor):
            return cls((), torch.device("cpu"))
        return cls(tuple(param.device_mesh.get_all_groups()), collective_device(param))

    @classmethod
    def of_each_mesh(cls, params: Iterable[Any]) -> list["Ranks"]:
        """Return the ranks of each of the parameters' meshes, the largest first."""
        by_mesh = {p.device_mesh: p for p in params if isinstance(p, DTensor)}
        return [cls.of(by_mesh[mesh]) for mesh in sorted(by_mesh, key=lambda mesh: -mesh.size())]

    @classmethod
    def world(cls, param: Tensor) -> "Ranks":
        """Return all ranks, with the parameter's device if their group serves it."""
        if not dist.is_initialized():
            return cls((), torch.device("cpu"))
        group: Any = dist.group.WORLD
        served = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
        if param.device.type in served:
            return cls((group,), param.device)
        fallback = torch.device("cpu" if "cpu" in served else served[0])
        return cls((group,), group.bound_device_id or fallback)

    @property
    def coordinate(self) -> Coordinate:
        return tuple(group.rank() for group in self.groups)

    def all_gather_objects(self, value: Any) -> list[Any]:
        """Return every rank's value, in an order that is the same on all of them."""
        if not self.groups:
            return [value]
        data = pickle.dumps(value)
        longest = int(self._all_gather(torch.tensor([len(data)], device="cpu")).max())
        rows = self._all_gather(_as_tensor(data.ljust(longest))).view(-1, longest)
        return [pickle.loads(row.tobytes()) for row in rows.numpy()]

    def broadcast_object(self, value: Any) -> Any:
        """Return the first rank's value."""
        if not self.groups:
            return value
        data = _as_tensor(pickle.dumps(None if any(self.coordinate) else value))
        first = (0,) * len(self.groups)
        length = self.broadcast(torch.tensor(len(data), device="cpu"), (), torch.int64, first)
        data = self.broadcast(data, (int(length),), torch.uint8, first)
        return pickle.loads(data.cpu().numpy().tobytes())

    def broadcast(
        self, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, source: Coordinate
    ) -> Tensor:
        """Return the source's tensor, on this object's device. The others' tensors are not read."""
        if tensor is not None and source == self.coordinate:
            result = tensor.detach().to(self.device).contiguous()
        else:
            result = torch.empty(shape, dtype=dtype, device=self.device)
        if result.numel():
            data = result.reshape(-1).view(torch.uint8)  # a backend does not move every dtype
            for group, position in zip(self.groups, source, strict=True):
                dist.broadcast(data, dist.get_global_rank(group, position), group)
        return result

    def all_to_all(
        self, dim: int, outgoing: list[list[Tensor]], sizes: list[list[int]]
    ) -> list[list[Tensor]]:
        """Send pieces of bytes to each peer of one dimension, and receive pieces of given sizes.

        It empties `outgoing`, so that those pieces are freed before the others are allocated.
        """
        if self.groups[dim].size() == 1:
            return [outgoing.pop()]
        sent_sizes = [sum(map(len, pieces)) for pieces in outgoing]
        nothing = torch.empty(0, dtype=torch.uint8, device=self.device)
        sent = torch.cat([nothing, *(piece for pieces in outgoing for piece in pieces)])
        outgoing.clear()
        totals = list(map(sum, sizes))
        received = nothing.new_empty(sum(totals))
        dist.all_to_all_single(received, sent, totals, sent_sizes, self.groups[dim])
        rows = zip(received.split(totals), sizes, strict=True)
        return [list(row.split(lengths)) if lengths else [] for row, lengths in rows]

    def _all_gather(self, row: Tensor) -> Tensor:
        rows = row.to(self.device)
        for group in self.groups:
            parts = [torch.empty_like(rows) for _ in range(group.size())]
            dist.all_gather(parts, rows, group)
            rows = torch.cat(parts)
        return rows.cpu()


def first_error_across_ranks(message: str, params: Iterable[Any]) -> str:
    """Return the first error message of the ranks that share the parameters, or "". A collective.

    Every rank gets the same result, so that all of them raise or none does.
    """
    for ranks in Ranks.of_each_mesh(params):
        message = next(filter(None, ranks.all_gather_objects(message)), "")
    return message


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
