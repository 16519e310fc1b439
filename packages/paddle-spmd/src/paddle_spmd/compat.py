"""Paddle's interface to its sharding rules, over this package's rules. It needs no Paddle.

Mesh dimensions go by number here, and -1 means that a tensor dimension is not sharded.
"""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from paddle_spmd._inference import Strategy, infer_backward, infer_forward
from paddle_spmd._rules import RULES, Rule, find_rule
from paddle_spmd._sharding import Mesh, Reduction, Sharding

__all__ = [
    "DistTensorSpec",
    "ProcessMesh",
    "SpmdRule",
    "TensorDistAttr",
    "contains_spmd_rule",
    "get_phi_spmd_rule",
]

_UNREPORTED_OUTPUTS = {"dropout": 1}  # Paddle's registry leaves out the mask


class ProcessMesh:
    """Process ids in a grid, given as nested lists or an array."""

    def __init__(self, mesh: Any, dim_names: Sequence[str] | None = None) -> None:
        level = [mesh.tolist() if hasattr(mesh, "tolist") else mesh]
        self.shape: list[int] = []
        while level and all(isinstance(row, list | tuple) for row in level):
            if len(set(map(len, level))) > 1:
                raise ValueError(f"the rows of mesh {mesh} differ in length")
            self.shape.append(len(level[0]))
            level = [item for row in level for item in row]
        are_ids = all(isinstance(item, int) and item >= 0 for item in level)
        if not (self.shape and level and are_ids and len(set(level)) == len(level)):
            raise ValueError(f"mesh must be a grid of distinct process ids, not {mesh!r}")
        self.process_ids: list[int] = level
        self.ndim = len(self.shape)
        self.dim_names = list(dim_names or (f"d{dim}" for dim in range(self.ndim)))
        if len(set(self.dim_names)) != self.ndim:
            raise ValueError(f"dim_names must be {self.ndim} distinct names, not {dim_names}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessMesh) and _identity(self) == _identity(other)

    def __hash__(self) -> int:
        return hash(_identity(self))

    def __repr__(self) -> str:
        return f"ProcessMesh(shape={self.shape}, process_ids={self.process_ids})"


@dataclass
class TensorDistAttr:
    """How a tensor lies on a mesh."""

    multi_dims_mapping: list[list[int]] = field(default_factory=list)
    """The mesh dimensions that cut each tensor dimension."""
    process_mesh: Any = None
    partial_status: dict[int, str] = field(default_factory=dict)
    """From a mesh dimension to the reduction that is pending along it, such as "SUM"."""

    @property
    def dims_mapping(self) -> list[int]:
        if any(len(dims) > 1 for dims in self.multi_dims_mapping):
            raise ValueError("a dimension is cut more than once: read multi_dims_mapping")
        return [dims[0] if dims else -1 for dims in self.multi_dims_mapping]

    @dims_mapping.setter
    def dims_mapping(self, mapping: Iterable[int]) -> None:
        self.multi_dims_mapping = [[] if dim == -1 else [dim] for dim in mapping]

    def _is_partial(self) -> bool:
        return bool(self.partial_status)

    def _partial_dims(self) -> set[int]:
        return set(self.partial_status)

    def _set_partial_dims(self, dims: Iterable[int]) -> None:
        self.partial_status = self.partial_status | dict.fromkeys(dims, "SUM")

    def _clean_partial_status(self) -> None:
        self.partial_status = {}


class DistTensorSpec:
    """A tensor's shape, with its own copy of an attr, as in Paddle."""

    def __init__(self, shape: Iterable[int], attr: TensorDistAttr) -> None:
        self.shape = list(shape)
        self.dist_attr = copy(attr)  # each setter rebinds, so a shallow copy is enough

    def get_dims_mapping(self) -> list[int]:
        return self.dist_attr.dims_mapping

    def set_dims_mapping(self, mapping: Iterable[int]) -> None:
        self.dist_attr.dims_mapping = list(mapping)

    def get_process_mesh(self) -> Any:
        return self.dist_attr.process_mesh

    def set_process_mesh(self, mesh: ProcessMesh) -> None:
        self.dist_attr.process_mesh = mesh


class SpmdRule:
    """Both methods give `(input_attrs, output_attrs)`. A list of inputs comes back as a list."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule

    def infer_forward(self, *arguments: Any) -> tuple[list[Any], list[TensorDistAttr]]:
        """Takes the input specs, then the attributes. The inputs' shardings decide."""
        count = len(self._rule.tensors)
        call = _Call(self._rule, arguments[:count], arguments[count:])
        shardings = call.shardings(call.inputs, "input")
        return call.answer(infer_forward(call.op, call.mesh, shardings))

    def infer_backward(self, *arguments: Any) -> tuple[list[Any], list[TensorDistAttr]]:
        """Takes the input specs, the output specs, then the attributes. The outputs' decide."""
        count = end = len(self._rule.tensors)
        while end < len(arguments) and _specs_in(arguments[end]):
            end += 1
        outputs = [spec for argument in arguments[count:end] for spec in _specs_in(argument)]
        call = _Call(self._rule, arguments[:count], arguments[end:], outputs)
        shardings = call.shardings(outputs, "output")
        ranks = [len(dims) for dims in call.op.outputs]
        if [len(spec.shape) for spec in outputs] != ranks[: call.reported]:
            raise ValueError(
                f"{self._rule.name}: expected outputs of {ranks[: call.reported]} dimensions, "
                f"not the shapes {[spec.shape for spec in outputs]}"
            )
        shardings += map(Sharding.replicated, ranks[call.reported :])
        return call.answer(infer_backward(call.op, call.mesh, shardings))


def get_phi_spmd_rule(name: str) -> SpmdRule:
    """The rule for an op. Raises ValueError if there is none."""
    return SpmdRule(find_rule(name))


def contains_spmd_rule(name: str) -> bool:
    return name in RULES


class _Call:
    """One query, translated for the core."""

    def __init__(
        self, rule: Rule, tensors: Sequence[Any], attributes: Sequence[Any], outputs: Any = ()
    ) -> None:
        self.name, self.tensors = rule.name, tensors
        if len(tensors) < len(rule.tensors) or not all(map(_specs_in, tensors)):
            raise ValueError(f"{rule.name}: expected specs for {', '.join(rule.tensors)} first")
        self.inputs = [spec for tensor in tensors for spec in _specs_in(tensor)]
        shapes = [
            tuple(t.shape) if isinstance(t, DistTensorSpec) else [tuple(s.shape) for s in t]
            for t in tensors
        ]
        self.op = rule.describe(*shapes, *attributes)
        self.reported = len(self.op.outputs) - _UNREPORTED_OUTPUTS.get(rule.name, 0)

        meshes = [spec.get_process_mesh() for spec in [*self.inputs, *outputs]]
        meshes = [mesh for mesh in meshes if mesh is not None]
        if len(set(map(_identity, meshes))) != 1:
            raise ValueError(f"{rule.name}: the specs need one process_mesh, and have {meshes}")
        self.process_mesh = meshes[0]
        self.mesh = Mesh(**{str(dim): size for dim, size in enumerate(meshes[0].shape)})

    def shardings(self, specs: Sequence[DistTensorSpec], role: str) -> list[Sharding]:
        result = []
        for index, spec in enumerate(specs):
            attr = spec.dist_attr
            try:
                dims = tuple(tuple(map(str, dims)) for dims in attr.multi_dims_mapping)
                partial = {(str(dim), Reduction(kind)) for dim, kind in attr.partial_status.items()}
                result.append(Sharding(dims, frozenset(partial)))
                result[-1].check(tuple(spec.shape), self.mesh)
            except ValueError as error:
                raise ValueError(f"{self.name}: {role} {index}: {error}") from None
        return result

    def answer(self, strategy: Strategy) -> tuple[list[Any], list[TensorDistAttr]]:
        attrs = map(self._attr, strategy.inputs)
        inputs = [
            next(attrs) if isinstance(tensor, DistTensorSpec) else [next(attrs) for _ in tensor]
            for tensor in self.tensors
        ]
        return inputs, list(map(self._attr, strategy.outputs[: self.reported]))

    def _attr(self, sharding: Sharding) -> TensorDistAttr:
        dims = [list(map(int, axes)) for axes in sharding.dims]
        partial = {int(axis): kind.value for axis, kind in sorted(sharding.partial)}
        return TensorDistAttr(dims, self.process_mesh, partial)


def _specs_in(argument: Any) -> list[DistTensorSpec]:
    items = argument if isinstance(argument, list | tuple) else [argument]
    return list(items) if all(isinstance(item, DistTensorSpec) for item in items) else []


def _identity(mesh: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(mesh.shape), tuple(mesh.process_ids)
