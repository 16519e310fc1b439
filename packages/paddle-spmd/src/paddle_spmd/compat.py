"""Paddle's interface to its sharding rules, over this package's rules. It needs no Paddle.

Mesh dimensions go by number here, and -1 means that a tensor dimension is not sharded.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from marshal import dumps, loads
from typing import Any

import numpy as np

from paddle_spmd import _private
from paddle_spmd._rules import RULES, Rule, find_rule
from paddle_spmd._rules.call import Call, plain
from paddle_spmd._sharding import Mesh, Reduction, Sharding

__all__ = [
    "DistTensorSpec",
    "ProcessMesh",
    "SpmdRule",
    "TensorDistAttr",
    "contains_spmd_rule",
    "get_phi_spmd_rule",
]

_REMEMBERED = 4096
_Attr = tuple[list[list[int]], dict[int, str]]
_Result = tuple[list[Any], list["TensorDistAttr"]]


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
        return hasattr(other, "process_ids") and _identity(self) == _identity(other)

    def __hash__(self) -> int:
        return hash(_identity(self))

    def __repr__(self) -> str:
        return f"ProcessMesh(shape={self.shape}, process_ids={self.process_ids})"


@dataclass(init=False)
class TensorDistAttr:
    """How a tensor lies on a mesh."""

    multi_dims_mapping: list[list[int]]
    """The mesh dimensions that cut each tensor dimension."""
    process_mesh: Any
    partial_status: dict[int, str]
    """From a mesh dimension to the reduction that is pending along it, such as "SUM"."""

    def __init__(
        self,
        multi_dims_mapping: Any = (),
        process_mesh: Any = None,
        partial_status: dict[int, str] | None = None,
    ) -> None:
        """From the fields, or as a copy of another attr."""
        dims = multi_dims_mapping
        if isinstance(dims, TensorDistAttr):
            process_mesh, partial_status = dims.process_mesh, dims.partial_status
            dims = dims.multi_dims_mapping
        elif hasattr(dims, "dims_mapping"):
            dims, process_mesh, partial_status = _read(str(dims))
        self.multi_dims_mapping = [*map(list, dims)]
        self.process_mesh = process_mesh
        self.partial_status = dict(partial_status or {})

    @property
    def dims_mapping(self) -> list[int]:
        if any(len(dims) > 1 for dims in self.multi_dims_mapping):
            raise ValueError("a dimension is cut more than once: read multi_dims_mapping")
        return [dims[0] if dims else -1 for dims in self.multi_dims_mapping]

    @dims_mapping.setter
    def dims_mapping(self, mapping: Iterable[int]) -> None:
        self.multi_dims_mapping = [
            dim if isinstance(dim, list) else [] if dim == -1 else [dim]
            for dim in plain([*mapping])
        ]

    def _is_partial(self) -> bool:
        return bool(self.partial_status)

    def _partial_dims(self) -> set[int]:
        return set(self.partial_status)

    def _set_partial_dims(self, dims: Iterable[int]) -> None:
        self.partial_status = self.partial_status | dict.fromkeys(dims, "SUM")

    def _clean_partial_dims(self, dims: Iterable[int]) -> None:
        kept = self.partial_status.keys() - set(dims)
        self.partial_status = {dim: self.partial_status[dim] for dim in sorted(kept)}

    def _clean_partial_status(self) -> None:
        self.partial_status = {}


class DistTensorSpec:
    """A tensor's shape, with its own copy of an attr, as in Paddle."""

    def __init__(self, shape: Any = (), attr: Any = None) -> None:
        """From a shape and an attr, or as a copy of another spec."""
        if hasattr(shape, "set_dims_mapping"):
            shape, attr = shape.shape, getattr(shape, "dist_attr", shape)
        self.shape: list[int] = plain([*shape])
        self.dist_attr = TensorDistAttr() if attr is None else TensorDistAttr(attr)

    def dims_mapping(self) -> list[int]:
        return self.dist_attr.dims_mapping

    def process_mesh(self) -> Any:
        return self.dist_attr.process_mesh

    get_dims_mapping, get_process_mesh = dims_mapping, process_mesh

    def set_dims_mapping(self, mapping: Iterable[int]) -> None:
        self.dist_attr.dims_mapping = list(mapping)

    def set_process_mesh(self, mesh: ProcessMesh) -> None:
        self.dist_attr.process_mesh = mesh

    def __repr__(self) -> str:
        return f"DistTensorSpec({self.shape}, {self.dist_attr})"


class SpmdRule:
    """Both methods give `(input_attrs, output_attrs)`. A list of inputs comes back as a list.

    They take this module's specs or Paddle's own.
    """

    def __init__(self, rule: Rule) -> None:
        self._rule = rule

    def infer_forward(self, *arguments: Any) -> tuple[list[Any], list[TensorDistAttr]]:
        """Takes the input specs, then the attributes. The inputs' shardings decide."""
        return _infer(self._rule, False, arguments)

    def infer_backward(self, *arguments: Any) -> tuple[list[Any], list[TensorDistAttr]]:
        """Takes the input specs, the output specs, then the attributes. The outputs' decide."""
        return _infer(self._rule, True, arguments)


def get_phi_spmd_rule(name: str) -> SpmdRule:
    """The rule for an op. Raises ValueError if there is none."""
    return SpmdRule(find_rule(name))


def contains_spmd_rule(name: str) -> bool:
    return name in RULES


_answers: dict[tuple[object, ...], bytes] = {}


def _infer(rule: Rule, backward: bool, arguments: Sequence[Any]) -> _Result:
    """Specs and attrs are mutable, so questions and answers are remembered as bytes."""
    meshes: list[Any] = []
    tensors: list[Any] = []
    for argument in arguments:
        if (tensor := _tensor(argument, meshes)) is None:
            break
        tensors.append(tensor)
    mesh = meshes[0] if meshes else None
    for other in meshes:
        if other is not mesh and _identity(other) != _identity(mesh):
            raise ValueError(f"{rule.name}: the specs need one process_mesh, and have {meshes}")
    if mesh is None:
        _check_nesting(rule, tensors)
        raise ValueError(f"{rule.name}: the specs need one process_mesh, and have none")
    attributes = arguments[len(tensors) :]
    try:
        # Later versions of the format depend on objects' reference counts.
        key: list[object] = [rule, dumps((backward, mesh.shape, tensors), 2)]
        for value in attributes:
            key += type(value), dumps(value, 2) if type(value) is list else value
        answer = _answers.get(tuple(key))
    except (TypeError, ValueError):  # an array, say
        key, answer = [], None
    if answer is None:
        answer = dumps(_answer(rule, backward, mesh.shape, tensors, attributes), 2)
        if len(_answers) >= _REMEMBERED:
            _answers.clear()
        if key and not [value for value in attributes if hasattr(value, "numpy")]:  # it can change
            _answers[tuple(key)] = answer
    inputs, outputs = loads(answer)
    return _attrs(inputs, mesh), _attrs(outputs, mesh)


def _attrs(items: list[Any], mesh: Any) -> list[Any]:
    """Each takes its fields as they are, which is faster than the constructor's copying."""
    attrs: list[Any] = []
    for item in items:
        if type(item) is list:
            attrs.append(_attrs(item, mesh))
        else:
            attrs.append(attr := object.__new__(TensorDistAttr))
            attr.multi_dims_mapping, attr.partial_status = item
            attr.process_mesh = mesh
    return attrs


def _tensor(argument: Any, meshes: list[Any]) -> Any:
    """A spec as a tuple and a list of specs as a list, with their meshes noted. Otherwise None."""
    if isinstance(argument, DistTensorSpec):
        attr = argument.dist_attr
        dims, mesh, partial = attr.multi_dims_mapping, attr.process_mesh, attr.partial_status
    elif isinstance(argument, (list, tuple)):
        if not (argument and hasattr(argument[0], "set_dims_mapping")):
            return None
        items = [_tensor(item, meshes) for item in argument]
        return items if {*map(type, items)} == {tuple} else None
    elif hasattr(argument, "set_dims_mapping"):  # Paddle's own
        dims, mesh, partial = _read(str(argument))
    else:
        return None
    if mesh is not None:
        meshes.append(mesh)
    return argument.shape, dims, partial


@lru_cache(_REMEMBERED)
def _read(text: str) -> tuple[list[list[int]], ProcessMesh | None, dict[int, str]]:
    """The fields of one of Paddle's attrs, from how it prints."""
    shape, ids, names, dims, partial = _private.read_attr(text)
    return dims, _grid(tuple(shape), tuple(ids), tuple(names)) if shape else None, partial


@lru_cache
def _grid(shape: tuple[int, ...], ids: tuple[int, ...], names: tuple[str, ...]) -> ProcessMesh:
    return ProcessMesh(np.reshape(ids, shape), names if len({*names}) == len(shape) else None)


def _check_nesting(rule: Rule, tensors: Sequence[Any]) -> None:
    for index, name in enumerate(rule.tensors):
        if index == len(tensors) or (type(tensors[index]) is list) != (name in rule.lists):
            wanted = (f"a list for {name}" if name in rule.lists else name for name in rule.tensors)
            raise ValueError(f"{rule.name}: expected specs for {', '.join(wanted)} first")


def _answer(
    rule: Rule, backward: bool, sizes: Sequence[int], tensors: list[Any], attributes: Sequence[Any]
) -> tuple[list[Any], list[_Attr]]:
    _check_nesting(rule, tensors)
    count, takes_outputs = len(rule.tensors), rule.takes_outputs
    shapes = [[s[0] for s in item] if type(item) is list else item[0] for item in tensors[:count]]
    inputs, outputs = tensors[: count - takes_outputs], tensors[count - takes_outputs :]
    if tensors[count:] and not backward:  # such as dropout's seed, which no rule looks at
        attributes = [DistTensorSpec(spec[0]) for spec in _flat(tensors[count:])] + [*attributes]
    call, mesh = Call(rule, *shapes, *attributes), _mesh(tuple(sizes))
    reported = _private.REPORTED_OUTPUTS.get(rule.name, len(call.description.outputs))
    if backward:
        strategy = call.backward(mesh, _wanted(rule, call, _flat(outputs), reported))
    else:
        strategy = call.forward(mesh, [_sharding(rule, spec) for spec in _flat(inputs)])
    required: list[Any] = [*map(_attr, strategy.inputs)]
    if rule.lists and not takes_outputs:
        rest = iter(required)
        required = [[next(rest) for _ in t] if type(t) is list else next(rest) for t in inputs]
    return required, [*map(_attr, strategy.outputs), ([], {})][:reported]


def _wanted(rule: Rule, call: Call, specs: Sequence[Any], reported: int) -> list[Sharding]:
    """The outputs' shardings. One that is absent, or that Paddle leaves out, asks for nothing."""
    outputs = call.description.outputs
    if len(specs) not in (reported, len(outputs)):
        raise ValueError(f"{rule.name}: expected specs for {reported} outputs, not {len(specs)}")
    call.check_outputs([tuple(spec[0]) for spec in specs])
    return [
        _sharding(rule, specs[index])
        if index < len(specs) and len(specs[index][0]) == len(dims)
        else Sharding.replicated(len(dims))
        for index, dims in enumerate(outputs)
    ]


def _flat(tensors: Sequence[Any]) -> list[Any]:
    return [spec for item in tensors for spec in (item if type(item) is list else [item])]


@lru_cache
def _mesh(sizes: tuple[int, ...]) -> Mesh:
    return Mesh(**{str(dim): size for dim, size in enumerate(sizes)})


def _sharding(rule: Rule, spec: Any) -> Sharding:
    _, dims, partial = spec
    try:
        return _named(tuple(map(tuple, dims)), tuple(partial.items()))
    except (TypeError, ValueError):
        raise ValueError(
            f"{rule.name}: expected lists of mesh dimensions and a partial_status of "
            f"{', '.join(Reduction)}, not {dims} and {partial}"
        ) from None


@lru_cache(_REMEMBERED)
def _named(dims: tuple[tuple[int, ...], ...], partial: tuple[tuple[int, str], ...]) -> Sharding:
    terms = frozenset((str(dim), Reduction(kind)) for dim, kind in partial)
    return Sharding(tuple(tuple(map(str, axes)) for axes in dims), terms)


@lru_cache(_REMEMBERED)
def _attr(sharding: Sharding) -> _Attr:
    dims = [list(map(int, axes)) for axes in sharding.dims]
    return dims, {int(axis): str(kind) for axis, kind in sorted(sharding.partial)}


def _identity(mesh: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(mesh.shape), tuple(mesh.process_ids)
