"""This rank's shard of a parameter, and conversions between local, distributed and full tensors."""

from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any

import torch
import torch.distributed.tensor as distributed

from torch_optim_patch import _private
from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._sharding.layout import Box, Layout, Split, box_numel


def local_tensor(tensor: Any) -> Any:
    """Return a DTensor's local shard, or any other value unchanged."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def full_tensor(tensor: Any) -> Any:
    """Return a DTensor's full value, or any other value unchanged.

    This is a collective, unless the DTensor is replicated.
    """
    if not isinstance(tensor, distributed.DTensor):
        return tensor
    if all(placement.is_replicate() for placement in tensor.placements):
        return tensor.to_local()
    return _for_collective(tensor).full_tensor().to(tensor.device).contiguous()


def redistribute(tensor: Any, placements: Any) -> Any:
    """Return the DTensor with other placements, on the same device. A collective."""
    return _for_collective(tensor).redistribute(placements=placements).to(tensor.device)


def _for_collective(tensor: Any) -> Any:
    return tensor if tensor.is_meta else tensor.to(collective_device(tensor))


def collective_device(tensor: Any) -> torch.device:
    """Return a device that the groups of the DTensor's mesh serve, which is its own if possible.

    Under CPU offload the shards are on the CPU, while the groups may have only NCCL.
    """
    device: torch.device = tensor.device
    mesh = tensor.device_mesh
    if device.type == mesh.device_type:
        return device
    groups = mesh.get_all_groups()
    served = (torch.distributed.get_backend_config(group) for group in groups)
    if not tensor.is_meta and all(f"{device.type}:" in backends for backends in served):
        return device
    # A group that is not bound to a GPU uses the current one, as FSDP does.
    return groups[0].bound_device_id or torch.device(mesh.device_type)


def from_local(part: torch.Tensor, mesh: Any, placements: Any, shape: tuple[int, ...]) -> Any:
    """Make a DTensor that shares the memory of `part`, also if that is not on the mesh's device."""
    is_offloaded = part.device.type != mesh.device_type  # torch would copy it to that device
    joined = distributed.DTensor.from_local(
        part.to("meta") if is_offloaded else part,
        mesh,
        placements,
        shape=torch.Size(shape),
        stride=tuple(prod(shape[dim + 1 :]) for dim in range(len(shape))),
    )
    return _private.with_local_tensor(joined, part.detach()) if is_offloaded else joined


def replicated(full: torch.Tensor, mesh: Any) -> torch.Tensor:
    """Make a DTensor that shares the memory of a tensor that every rank has."""
    result: torch.Tensor = from_local(full, mesh, [distributed.Replicate()] * mesh.ndim, full.shape)
    return result


def distribute_like(shard: torch.Tensor, param: Any) -> torch.Tensor:
    """Make a DTensor placed like `param`. Without the shape, torch would assume even shards."""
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
    """For each mesh dimension, whether it shards the parameter rather than replicates it."""
    placements: tuple[Any, ...] = ()

    @classmethod
    def of(cls, param: Any) -> "Shard":
        """Locate this rank's shard of `param`, or raise if its placements are not supported."""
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
            layout=Layout(tuple(param.shape), tuple(splits)),
            index=index,
            mesh=mesh,
            sharded_mesh_dims=sharded_mesh_dims,
            placements=tuple(placements),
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
        """Return a view of this shard within a full tensor."""
        return tensor[tuple(slice(span.start, span.stop) for span in self.box)]

    def has_same_placement(self, tensor: Any) -> bool:
        """Return whether `tensor` is a DTensor with the parameter's mesh and placements."""
        return isinstance(tensor, distributed.DTensor) and (
            (tensor.device_mesh, tensor.placements) == (self.mesh, self.placements)
        )

    def local_part(self, tensor: Any) -> torch.Tensor:
        """Return this shard of a tensor that has the parameter's shape and any placements."""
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
        """Build the tensor, placed like the parameter, whose local shard is `values`."""
        return self._join(values.view(self.shape), self.placements, self.layout.shape)

    def vector_range(self, length: int) -> range:
        """Return this rank's indices in a vector laid out as `layout.for_vector(length)`."""
        return self.layout.for_vector(length).boxes[self.index][0]

    def distribute_vector(self, piece: torch.Tensor, length: int) -> torch.Tensor:
        """Build the sharded vector whose local part is `piece`."""
        return self._join(piece, self._placements(distributed.Shard(0)), (length,))

    def shard_vector(self, vector: torch.Tensor) -> torch.Tensor:
        """Build a sharded vector from a full one that every rank has."""
        mine = self.vector_range(len(vector))
        return self.distribute_vector(vector[mine.start : mine.stop].clone(), len(vector))

    def local_vector(self, vector: Any) -> torch.Tensor:
        """Return this rank's part of a vector that has any placements."""
        vector_shard = Shard(
            layout=self.layout.for_vector(len(vector)),
            index=self.index,
            mesh=self.mesh,
            sharded_mesh_dims=self.sharded_mesh_dims,
            placements=tuple(self._placements(distributed.Shard(0))),
        )
        return vector_shard.local_part(vector)

    def flat_indices(self, device: torch.device) -> torch.Tensor:
        """Return the index of each element of this shard in the flattened parameter."""
        return _flat_indices(self.box, self.layout.shape, device)

    def sample(self, values: torch.Tensor, step: int) -> torch.Tensor:
        """Return this shard's part of `param.flatten()[::step]`, given its flattened values.

        It uses no mask, since the host would have to wait for the size of the result.
        """
        box, shape = self.box, self.layout.shape
        if all(split.dim == 0 for split in self.layout.splits):
            start = box[0].start * prod(shape[1:]) if box else 0
            return values[-start % step :: step]
        is_sampled = self.flat_indices(values.device) % step == 0
        return values[is_sampled.nonzero_static(size=_count_samples(box, shape, step)).view(-1)]

    def sum_over_shards(self, term: torch.Tensor) -> torch.Tensor:
        """Add up one tensor from each shard. A collective."""
        total: torch.Tensor = full_tensor(
            self._join(term, self._placements(distributed.Partial()), term.shape)
        )
        return total

    def _join(self, part: torch.Tensor, placements: Any, shape: tuple[int, ...]) -> torch.Tensor:
        if self.mesh is None:
            return part
        joined: torch.Tensor = from_local(part, self.mesh, placements, shape)
        return joined

    def _placements(self, where_sharded: distributed.Placement) -> list[distributed.Placement]:
        return [
            where_sharded if is_sharded else distributed.Replicate()
            for is_sharded in self.sharded_mesh_dims
        ]


def _flat_indices(box: Box, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    result = torch.zeros((), dtype=torch.int64, device=device)
    for span, size in zip(box, shape, strict=True):
        result = result[..., None] * size + torch.arange(len(span), device=device) + span.start
    return result.view(-1)


@cache
def _count_samples(box: Box, shape: tuple[int, ...], step: int) -> int:
    return int((_flat_indices(box, shape, torch.device("cpu")) % step == 0).sum())


def _unsupported(param: Any) -> OptimizerStateError:
    return OptimizerStateError(
        f"cannot locate the shards of a {tuple(param.shape)} parameter placed as "
        f"{param.placements}. Use Shard and Replicate, as FSDP2 and tensor parallelism do."
    )
