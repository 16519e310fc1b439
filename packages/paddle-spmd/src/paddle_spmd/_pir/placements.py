"""Reads a model's own placements, and records the reshards in its `forward`."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_spmd import _private
from paddle_spmd._pir.reader import Handle
from paddle_spmd._pir.recording import Recording
from paddle_spmd._pir.user_code import current_line
from paddle_spmd._sharding import Mesh, Reduction, Sharding, Spec


class _Unchanged(dist.Replicate):
    """An activation's placement, which is not known yet. A reshard to it leaves its axis alone."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def _note(self) -> None:
        self._recording.assume(
            f"{current_line()} looks at the placement of an activation, which is not known while "
            "tracing. It is told that the tensor is replicated."
        )

    def __eq__(self, other: object) -> bool:
        self._note()
        return isinstance(other, dist.Replicate)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return 0

    def __deepcopy__(self, memo: object) -> "_Unchanged":
        return self

    def is_replicated(self) -> bool:
        self._note()
        return True

    def is_shard(self, dim: int | None = None) -> bool:
        return not self.is_replicated()

    def is_partial(self) -> bool:
        return not self.is_replicated()


class Placements:
    def __init__(
        self, recording: Recording, tensors: Mapping[str, Any], inputs: Mapping[str, Any]
    ) -> None:
        self._recording = recording
        self._sizes: dict[str, int] = {}
        self._process_mesh: Any = None
        self.specs: dict[str, Spec] = {}
        """The spec of each source that the model shards."""
        for name, tensor in tensors.items():
            if tensor.is_dist():
                self._add_source(name, len(tensor.shape), tensor.process_mesh, tensor.placements)
        for name, spec in inputs.items():
            if getattr(spec, "mesh", None) is not None:  # it is a `DistributedInputSpec`
                self._add_source(name, len(spec.shape), spec.mesh, spec.placements)

    @property
    def mesh(self) -> Mesh | None:
        return Mesh(**self._sizes) if self._sizes else None

    def patches(self) -> list[_private.Patch]:
        def is_dist(_: Handle) -> bool:
            # Paddle's ordinary functions must go on building an ordinary program.
            caller = sys._getframe(1).f_globals.get("__name__", "")
            is_ordinary = caller.startswith("paddle.") and ".distributed" not in caller
            return self._process_mesh is not None and not is_ordinary

        return [
            *_private.reshard_patches(self._reshard),
            (paddle.pir.Value, "is_dist", is_dist),
            (paddle.pir.Value, "placements", property(self._placements_of)),
            (paddle.pir.Value, "process_mesh", property(lambda _: self._process_mesh)),
        ]

    def _add_mesh(self, mesh: Any) -> None:
        sizes = dict(zip(mesh.dim_names, mesh.shape, strict=True))
        for axis, size in sizes.items():
            if self._sizes.get(axis, size) != size:
                raise ValueError(
                    f"the model has meshes whose axis {axis!r} has {self._sizes[axis]} devices and "
                    f"{size}. Give the two axes different names."
                )
        if self._process_mesh is not None and self._process_mesh.process_ids != mesh.process_ids:
            self._recording.assume(
                "The model uses meshes of different ranks, as a pipeline does. They are modelled "
                "as one mesh, whose devices hold and run all of the model."
            )
        if self._process_mesh is None or len(sizes) > len(self._process_mesh.shape):
            self._process_mesh = mesh
            self._sizes = sizes | self._sizes
        self._sizes |= sizes

    def _add_source(self, name: str, ndim: int, mesh: Any, placements: Sequence[Any]) -> None:
        self._add_mesh(mesh)
        pairs = zip(mesh.dim_names, placements, strict=False)
        shards = [(axis, item.get_dim() % ndim) for axis, item in pairs if item.is_shard()]
        if shards:
            dims = [[axis for axis, own in shards if own == dim] for dim in range(ndim)]
            self.specs[name] = Sharding.of(dims).spec

    def _placements_of(self, value: Handle) -> list[Any] | None:
        source = self._recording.by_source.get(value.hash())
        if isinstance(source, paddle.Tensor):
            return list(source.placements or ()) if source.is_dist() else None
        if self._process_mesh is None:
            return None
        return [_Unchanged(self._recording) for _ in self._process_mesh.shape]

    def _reshard(self, x: Handle, mesh: Any, placements: Sequence[Any]) -> Handle:
        """Append a copy that stands for the reshard."""
        self._add_mesh(mesh)

        def role(placement: Any) -> int | str | None:
            if placement.is_shard():
                return int(placement.get_dim()) % len(x.shape)
            if placement.is_partial():
                return str(list(Reduction)[int(placement.reduce_type())])
            return None

        padded = [*placements, *[dist.Replicate()] * (len(mesh.shape) - len(placements))]
        targets = [
            [axis, role(placement)]
            for axis, placement in zip(mesh.dim_names, padded, strict=False)
            if not isinstance(placement, _Unchanged)
        ]
        copy = _private.op_builder("assign")(x)
        self._recording.reader.extra_attributes[copy.get_defining_op().id()] = {
            "placements": targets
        }
        return copy
