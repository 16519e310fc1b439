"""This rank's share of a parameter, and the tensors that go with it."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
import torch.distributed.tensor as distributed

from torch_optim_patch import _private
from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._sharding.layout import Box, Layout, Split, box_numel


def local_tensor(tensor: Any) -> Any:
    """A DTensor's shard. Anything else is its own shard."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def full_tensor(tensor: Any) -> Any:
    """A DTensor's full value, by a collective unless it is replicated. Anything else is whole."""
    if not isinstance(tensor, distributed.DTensor):
        return tensor
    if all(placement.is_replicate() for placement in tensor.placements):
        return tensor.to_local()
    return tensor.full_tensor().contiguous()


def all_gather_bytes(data: bytes, mesh: Any) -> list[bytes]:
    """The data of every rank of the mesh, which is of one length. A collective."""
    rows = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(mesh.device_type)
    for group in mesh.get_all_groups():
        parts = [torch.empty_like(rows) for _ in range(group.size())]
        torch.distributed.all_gather(parts, rows, group)
        rows = torch.cat(parts)
    return [row.tobytes() for row in rows.view(-1, len(data)).cpu().numpy()]


def first_error_across_ranks(message: str, params: Iterable[Any]) -> str:
    """Give every rank that shares the parameters one of the ranks' complaints, if any has one."""
    for mesh in dict.fromkeys(p.device_mesh for p in params if hasattr(p, "device_mesh")):
        rows = all_gather_bytes(message.encode()[:1024].ljust(1024), mesh)
        message = next(filter(None, (row.decode(errors="ignore").rstrip() for row in rows)), "")
    return message


def distribute_like(shard: torch.Tensor, param: Any) -> torch.Tensor:
    """Make a DTensor like `param`. Without the shape, torch would assume equal shards."""
    from torch.distributed.tensor import DTensor  # at the call, so that tests can replace it

    return DTensor.from_local(
        shard, param.device_mesh, param.placements, shape=param.shape, stride=param.stride()
    )


@dataclass(frozen=True)
class Shard:
    """One shard of a layout. The mesh is None for a parameter that is not distributed."""

    layout: Layout
    index: int = 0
    mesh: Any = None
    sharded_mesh_dims: tuple[bool, ...] = ()
    """For each mesh dimension, whether it cuts the parameter or replicates it."""
    placements: tuple[Any, ...] = ()

    @classmethod
    def of(cls, param: Any) -> "Shard":
        if not hasattr(param, "to_local"):
            return cls(Layout(tuple(param.shape)))
        mesh, placements = param.device_mesh, param.placements
        splits, index = [], 0
        for axis, placement in enumerate(placements):
            if placement.is_replicate():
                continue
            dim, factor = getattr(placement, "dim", None), _private.split_factor(placement)
            later = zip(placements[axis + 1 :], mesh.shape[axis + 1 :], strict=True)
            inner = prod(size for other, size in later if getattr(other, "dim", None) == dim)
            if dim is None or factor not in (1, inner):
                raise _unsupported(param)
            splits.append(Split(dim % param.ndim, mesh.size(axis), strided=factor > 1))
            index = index * mesh.size(axis) + mesh.get_local_rank(axis)
        sharded_mesh_dims = tuple(not placement.is_replicate() for placement in placements)
        shard = cls(
            Layout(tuple(param.shape), tuple(splits)),
            index,
            mesh,
            sharded_mesh_dims,
            tuple(placements),
        )
        # torch reports an empty shard's shape in more than one way.
        actual = param.to_local()
        if actual.shape != shard.shape and (actual.numel() or box_numel(shard.box)):
            raise _unsupported(param)
        return shard

    @property
    def box(self) -> Box:
        return self.layout.boxes[self.index]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.box))

    def local_view(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of this shard in a whole tensor."""
        return tensor[tuple(slice(span.start, span.stop) for span in self.box)]

    def has_same_placement(self, tensor: Any) -> bool:
        """Whether it is a DTensor that is placed as the parameter is."""
        return isinstance(tensor, distributed.DTensor) and (
            (tensor.device_mesh, tensor.placements) == (self.mesh, self.placements)
        )

    def local_part(self, tensor: Any) -> torch.Tensor:
        """This shard of a tensor with the parameter's shape, however that is placed."""
        if self.mesh is None:
            result: torch.Tensor = full_tensor(tensor)
        elif self.has_same_placement(tensor):
            result = tensor.to_local().reshape(self.shape)
        else:
            result = self.local_view(full_tensor(tensor)).clone(
                memory_format=torch.contiguous_format
            )
        return result

    def distribute(self, values: torch.Tensor) -> torch.Tensor:
        """The tensor, placed as the parameter is, of which this rank holds `values`."""
        return self._join(values.view(self.shape), self.placements, self.layout.shape)

    def vector_range(self, length: int) -> range:
        """This rank's part of a vector that is laid out as `layout.flat(length)`."""
        return self.layout.for_vector(length).boxes[self.index][0]

    def distribute_vector(self, piece: torch.Tensor, length: int) -> torch.Tensor:
        """The vector of which this rank holds `piece`."""
        return self._join(piece, self._placements(distributed.Shard(0)), (length,))

    def shard_vector(self, vector: torch.Tensor) -> torch.Tensor:
        """The same from a whole vector, which every rank has."""
        mine = self.vector_range(len(vector))
        return self.distribute_vector(vector[mine.start : mine.stop].clone(), len(vector))

    def local_vector(self, vector: Any) -> torch.Tensor:
        """This rank's part of a vector, however that is placed."""
        flat = self.layout.for_vector(len(vector)), self.index, self.mesh, self.sharded_mesh_dims
        return Shard(*flat, tuple(self._placements(distributed.Shard(0)))).local_part(vector)

    def flat_indices(self, device: torch.device) -> torch.Tensor:
        """Where each element of this shard is in the flattened parameter."""
        result = torch.zeros((), dtype=torch.int64, device=device)
        for span, size in zip(self.box, self.layout.shape, strict=True):
            result = result[..., None] * size + torch.arange(len(span), device=device) + span.start
        return result.view(-1)

    def sum_over_shards(self, term: torch.Tensor) -> torch.Tensor:
        """Add up one tensor from each shard. A collective."""
        total: torch.Tensor = full_tensor(
            self._join(term, self._placements(distributed.Partial()), term.shape)
        )
        return total

    def _join(self, part: torch.Tensor, placements: Any, shape: tuple[int, ...]) -> torch.Tensor:
        if self.mesh is None:
            return part
        stride = tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))
        joined = distributed.DTensor.from_local(
            part, self.mesh, placements, shape=torch.Size(shape), stride=stride
        )
        # Under CPU offload, `from_local` has moved it to the mesh's device.
        return joined if joined.device == part.device else joined.to(part.device)

    def _placements(self, where_cut: distributed.Placement) -> list[distributed.Placement]:
        return [
            where_cut if sharded_mesh_dims else distributed.Replicate()
            for sharded_mesh_dims in self.sharded_mesh_dims
        ]


def _unsupported(param: Any) -> OptimizerStateError:
    return OptimizerStateError(
        f"cannot locate the shards of a {tuple(param.shape)} parameter placed as "
        f"{param.placements}. Use Shard and Replicate, as FSDP2 and tensor parallelism do."
    )
