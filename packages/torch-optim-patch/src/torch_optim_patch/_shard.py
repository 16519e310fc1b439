"""This rank's share of a parameter, and the tensors that go with it."""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
import torch.distributed.tensor as distributed

from torch_optim_patch import _private
from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._layout import Box, Cut, Layout, volume


def local(tensor: Any) -> Any:
    """A DTensor's shard. Anything else is its own shard."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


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
    cutting: tuple[bool, ...] = ()
    """For each mesh dimension, whether it cuts the parameter or replicates it."""

    @classmethod
    def of(cls, param: Any) -> "Shard":
        if not hasattr(param, "to_local"):
            return cls(Layout(tuple(param.shape)))
        mesh, placements = param.device_mesh, param.placements
        cuts, index = [], 0
        for axis, placement in enumerate(placements):
            if placement.is_replicate():
                continue
            dim, factor = getattr(placement, "dim", None), _private.split_factor(placement)
            later = zip(placements[axis + 1 :], mesh.shape[axis + 1 :], strict=True)
            inner = prod(size for other, size in later if getattr(other, "dim", None) == dim)
            if dim is None or factor not in (1, inner):
                raise _unsupported(param)
            cuts.append(Cut(dim % param.ndim, mesh.size(axis), late=factor > 1))
            index = index * mesh.size(axis) + mesh.get_local_rank(axis)
        cutting = tuple(not placement.is_replicate() for placement in placements)
        shard = cls(Layout(tuple(param.shape), tuple(cuts)), index, mesh, cutting)
        # torch reports an empty shard's shape in more than one way.
        actual = param.to_local()
        if actual.shape != shard.shape and (actual.numel() or volume(shard.box)):
            raise _unsupported(param)
        return shard

    @property
    def box(self) -> Box:
        return self.layout.boxes[self.index]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.box))

    def vector(self, piece: torch.Tensor, length: int) -> distributed.DTensor:
        """The vector, laid out as `layout.flat(length)`, of which this rank holds `piece`."""
        placements = self._placements(distributed.Shard(0))
        return distributed.DTensor.from_local(
            piece, self.mesh, placements, shape=torch.Size([length]), stride=(1,)
        )

    def sum_over_shards(self, term: torch.Tensor) -> torch.Tensor:
        """Add up one tensor from each shard. A collective."""
        placements = self._placements(distributed.Partial())
        return distributed.DTensor.from_local(term, self.mesh, placements).full_tensor()

    def _placements(self, where_cut: distributed.Placement) -> list[distributed.Placement]:
        return [where_cut if cutting else distributed.Replicate() for cutting in self.cutting]


def _unsupported(param: Any) -> OptimizerStateError:
    return OptimizerStateError(
        f"cannot locate the shards of a {tuple(param.shape)} parameter placed as "
        f"{param.placements}. Use Shard and Replicate, as FSDP2 and tensor parallelism do."
    )
