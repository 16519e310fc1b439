"""Paddle's interface to its sharding rules, answered by this package's rules. It needs no Paddle.

The names and signatures follow those in `paddle.base.core`. Mesh dimensions are numbered here, and
-1 means that a tensor dimension is not sharded.
"""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from paddle_spmd import _private
from paddle_spmd._inference.description import Description, Factor
from paddle_spmd._inference.operation import Operation, Strategy
from paddle_spmd._inference.policy import Policy
from paddle_spmd._rules import RULES, Rule, find_rule
from paddle_spmd._rules.call import Call, plain
from paddle_spmd._rules.leniency import lenient_call
from paddle_spmd._sharding import Mesh, Reduction, Shape, Sharding

__all__ = [
    "DistTensorSpec",
    "ProcessMesh",
    "SpmdRule",
    "TensorDistAttr",
    "contains_spmd_rule",
    "get_phi_spmd_rule",
]

_CACHE_SIZE = 4096
_INT_TYPES = frozenset({int})
_SCALAR_TYPES = frozenset({bool, int, float, str, type(None)})

_FrozenSpec = tuple[Shape, tuple[tuple[int, ...], ...], tuple[tuple[int, str], ...]]
"""A spec's shape, its `multi_dims_mapping`, and the items of its `partial_status`."""
_AttrFields = tuple[list[list[int]], dict[int, str]]
"""An attr's `multi_dims_mapping` and `partial_status`. They are cached, so callers get copies."""
_Result = tuple[list[Any], list["TensorDistAttr"]]


class ProcessMesh:
    """A grid of process ids. Paddle's own `ProcessMesh` can be used wherever this one can.

    Two meshes are equal if they have the same shape and ids.

    Args:
        mesh: The ids, as nested lists or an array.
        dim_names: A name for each mesh dimension. By default, `d0`, `d1` and so on.

    Attributes:
        shape: The size of each mesh dimension.
        ndim: The number of mesh dimensions.
        process_ids: The ids, in row-major order.
        dim_names: The name of each mesh dimension.

    Raises:
        ValueError: The ids are not a regular grid of distinct non-negative integers, or there is
            not one distinct name for each dimension.

    Example:
        ```python
        from paddle_spmd.compat import ProcessMesh

        mesh = ProcessMesh([[0, 1, 2], [3, 4, 5]], dim_names=["dp", "mp"])
        print(mesh.shape)  # [2, 3]
        ```
    """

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
    """How a tensor is placed on a mesh. It is mutable, as Paddle's is.

    Args:
        multi_dims_mapping: The field's value. Or another attr to copy, which may be Paddle's own,
            in which case the other arguments are ignored.
        process_mesh: The field's value.
        partial_status: The field's value. By default, the tensor is not partial.

    Attributes:
        multi_dims_mapping: The mesh dimensions that shard each tensor dimension.
        process_mesh: The mesh, or None.
        partial_status: The pending reduction, such as `"SUM"`, along each partial mesh dimension.

    Example:
        ```python
        from paddle_spmd.compat import ProcessMesh, TensorDistAttr

        attr = TensorDistAttr()
        attr.process_mesh = ProcessMesh([0, 1])
        attr.dims_mapping = [0, -1]
        print(attr.multi_dims_mapping)  # [[0], []]
        ```
    """

    multi_dims_mapping: list[list[int]]
    process_mesh: Any
    partial_status: dict[int, str]

    def __init__(
        self,
        multi_dims_mapping: Any = (),
        process_mesh: Any = None,
        partial_status: dict[int, str] | None = None,
    ) -> None:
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
        """The mesh dimension that shards each tensor dimension, or -1. It can be assigned to.

        If several mesh dimensions shard one, this gives the largest and warns, as Paddle does.
        """
        if all(len(dims) < 2 for dims in self.multi_dims_mapping):
            return [dims[0] if dims else -1 for dims in self.multi_dims_mapping]
        warnings.warn(
            "a dimension is sharded more than once: read multi_dims_mapping", stacklevel=2
        )
        sizes = dict(enumerate(self.process_mesh.shape if self.process_mesh else ()))
        return [
            max(dims, key=lambda dim: sizes.get(dim, 0), default=-1)
            for dims in self.multi_dims_mapping
        ]

    @dims_mapping.setter
    def dims_mapping(self, mapping: Iterable[int]) -> None:
        self.multi_dims_mapping = [_mesh_dims(entry) for entry in plain([*mapping])]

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
    """A tensor's shape and its attr, which is what a rule takes for each tensor.

    Args:
        shape: The tensor's full shape, in which -1 is an unknown size. Or another spec to copy,
            which may be Paddle's own.
        attr: How the tensor is placed. The spec keeps its own copy, as in Paddle.

    Attributes:
        shape: The tensor's full shape.
        dist_attr: The spec's `TensorDistAttr`.
        get_dims_mapping: Another name for `dims_mapping`.
        get_process_mesh: Another name for `process_mesh`.

    Example:
        ```python
        from paddle_spmd.compat import DistTensorSpec, ProcessMesh, TensorDistAttr

        spec = DistTensorSpec([8, 16], TensorDistAttr([[0], []], ProcessMesh([0, 1])))
        spec.set_dims_mapping([-1, 0])
        print(spec.dims_mapping())  # [-1, 0]
        ```
    """

    def __init__(self, shape: Any = (), attr: Any = None) -> None:
        if hasattr(shape, "set_dims_mapping"):
            shape, attr = shape.shape, getattr(shape, "dist_attr", shape)
        self.shape: list[int] = plain([*shape])
        self.dist_attr = TensorDistAttr() if attr is None else TensorDistAttr(attr)

    def dims_mapping(self) -> list[int]:
        """Read how the tensor is sharded.

        Returns:
            The mesh dimension that shards each tensor dimension, or -1.
        """
        return self.dist_attr.dims_mapping

    def process_mesh(self) -> Any:
        """Read the tensor's mesh.

        Returns:
            The mesh, or None if it has not been set.
        """
        return self.dist_attr.process_mesh

    get_dims_mapping, get_process_mesh = dims_mapping, process_mesh

    def set_dims_mapping(self, mapping: Iterable[int]) -> None:
        """Change how the tensor is sharded.

        Args:
            mapping: The mesh dimension that shards each tensor dimension, or -1.
        """
        self.dist_attr.dims_mapping = list(mapping)

    def set_process_mesh(self, mesh: ProcessMesh) -> None:
        """Change the tensor's mesh.

        Args:
            mesh: The new mesh.
        """
        self.dist_attr.process_mesh = mesh

    def __repr__(self) -> str:
        return f"DistTensorSpec({self.shape}, {self.dist_attr})"


class SpmdRule:
    """One op's sharding rule, as `get_phi_spmd_rule` returns it.

    Its methods take this module's specs or Paddle's own, and return this module's attrs. Answers to
    repeated queries are cached.
    """

    def __init__(self, rule: Rule) -> None:
        self._rule = rule

    def infer_forward(self, *arguments: Any) -> tuple[list[Any], list[TensorDistAttr]]:
        """Infer shardings from those of the inputs.

        Args:
            *arguments: The inputs' specs and then the op's attributes, in Paddle's order. A list of
                tensors is a list of specs.

        Returns:
            The attrs that the inputs must be resharded to, and the attrs of the outputs. A list of
                input specs is answered by a list of attrs.

        Raises:
            ValueError: The op does not take these arguments, or the specs do not share one mesh.
        """
        return _infer(self._rule, False, arguments)

    def infer_backward(self, *arguments: Any) -> tuple[list[Any], list[TensorDistAttr]]:
        """Infer shardings from those of the outputs.

        Args:
            *arguments: The inputs' specs, the outputs' specs, and then the op's attributes.

        Returns:
            The attrs of the inputs and of the outputs, as for `infer_forward`.

        Raises:
            ValueError: The op does not take these arguments, or the specs do not share one mesh.
        """
        return _infer(self._rule, True, arguments)


def get_phi_spmd_rule(name: str) -> SpmdRule:
    """Look up an op's sharding rule.

    Args:
        name: The op's name in Paddle.

    Returns:
        The rule.

    Raises:
        ValueError: There is no rule of that name.

    Example:
        ```python
        from paddle_spmd.compat import DistTensorSpec, ProcessMesh, TensorDistAttr
        from paddle_spmd.compat import get_phi_spmd_rule

        mesh = ProcessMesh([[0, 1], [2, 3]])
        x = DistTensorSpec([8, 16], TensorDistAttr([[0], [1]], mesh))
        y = DistTensorSpec([16, 4], TensorDistAttr([[1], []], mesh))
        inputs, (out,) = get_phi_spmd_rule("matmul").infer_forward(x, y, False, False)
        print(out.dims_mapping, out.partial_status)  # [0, -1] {1: 'SUM'}
        ```
    """
    return SpmdRule(find_rule(name))


def contains_spmd_rule(name: str) -> bool:
    """Tell whether an op has a sharding rule.

    Args:
        name: The op's name in Paddle.

    Returns:
        True if `get_phi_spmd_rule` would find a rule.

    Example:
        ```python
        from paddle_spmd.compat import contains_spmd_rule

        print(contains_spmd_rule("matmul"), contains_spmd_rule("matmull"))  # True False
        ```
    """
    return name in RULES


class _SpecList(tuple[_FrozenSpec, ...]):
    """The frozen specs of a list of tensors. The type tells it from a single frozen spec."""


def _infer(rule: Rule, backward: bool, arguments: Sequence[Any]) -> _Result:
    """Specs and attrs are mutable, so the cache is keyed by frozen specs and returns copies."""
    meshes: list[Any] = []
    tensors: list[Any] = []
    for argument in arguments:
        if (tensor := _freeze_tensor(rule, argument, meshes)) is None:
            break
        tensors.append(tensor)
    mesh = meshes[0] if meshes else None
    for other in meshes:
        if other is not mesh and _identity(other) != _identity(mesh):
            # Backward inference places everything on the inputs' mesh, whatever the outputs had.
            input_meshes = meshes[: len(_flat(tensors[: len(rule.tensors)]))]
            if not backward or any(other is own for own in input_meshes):
                raise ValueError(f"{rule.name}: the specs need one process_mesh, and have {meshes}")
    if mesh is None:
        _nested(rule, tensors)
        raise ValueError(f"{rule.name}: the specs need one process_mesh, and have none")
    query = rule, backward, tuple(mesh.shape), tuple(tensors)
    attributes = arguments[len(tensors) :]
    frozen = _freeze_attributes(attributes)
    try:
        answer = None if frozen is None else _cached_answer(*query, *frozen)
    except TypeError:  # something is not hashable, such as an array
        answer = None
    inputs, outputs = answer or _answer(*query, *attributes)
    return _new_attrs(inputs, mesh), _new_attrs(outputs, mesh)


def _freeze_attributes(attributes: Sequence[Any]) -> Sequence[Any] | None:
    """Return the attributes as a cache key, or None if they cannot safely be one."""
    frozen = []
    for value in attributes:
        if type(value) in _SCALAR_TYPES:
            frozen.append(value)
        elif type(value) in (list, tuple):
            # As keys, (1,), (1.0,) and (True,) are equal, but a rule may accept only the first.
            if not _INT_TYPES.issuperset(map(type, value)):
                return None
            frozen.append(tuple(value))
        elif hasattr(value, "numpy"):  # a tensor is hashable, but its contents can change
            return None
        else:
            frozen.append(value)
    return frozen


def _new_attrs(items: list[Any], mesh: Any) -> list[Any]:
    """Make attrs from cached fields. The constructor is skipped, because it is slower."""
    attrs: list[Any] = []
    for item in items:
        if type(item) is list:
            attrs.append(_new_attrs(item, mesh))
        else:
            dims, partial = item
            attr = object.__new__(TensorDistAttr)
            attr.multi_dims_mapping = [*map(list.copy, dims)]
            attr.partial_status = partial.copy()
            attr.process_mesh = mesh
            attrs.append(attr)
    return attrs


def _freeze_tensor(rule: Rule, argument: Any, meshes: list[Any]) -> _FrozenSpec | _SpecList | None:
    """Freeze a spec or a list of specs, and append their meshes. Return None for an attribute."""
    if isinstance(argument, DistTensorSpec):
        attr = argument.dist_attr
        dims, mesh, partial = attr.multi_dims_mapping, attr.process_mesh, attr.partial_status
    elif isinstance(argument, (list, tuple)):
        if not (argument and hasattr(argument[0], "set_dims_mapping")):
            return None
        items: list[Any] = [_freeze_tensor(rule, item, meshes) for item in argument]
        return _SpecList(items) if {*map(type, items)} == {tuple} else None
    elif hasattr(argument, "set_dims_mapping"):  # Paddle's own spec
        dims, mesh, partial = _read(str(argument))
    else:
        return None
    if mesh is not None:
        meshes.append(mesh)
    shape = argument.shape
    if type(shape) is not list or not _INT_TYPES.issuperset(map(type, shape)):
        shape = _checked_shape(rule, shape)
    try:
        return tuple(shape), tuple(map(tuple, dims)), tuple(partial.items()) if partial else ()
    except TypeError:
        raise _malformed_attr(rule, dims, partial) from None


def _checked_shape(rule: Rule, shape: Any) -> list[int]:
    """Refuse sizes such as 8.0 before the cache, in whose keys they would equal integers."""
    sizes = [] if shape is None else plain(shape)
    if type(sizes) is not list or not _INT_TYPES.issuperset(map(type, sizes)):
        raise ValueError(f"{rule.name}: a spec needs a shape of sizes from -1 up, not {shape!r}")
    return sizes


def _malformed_attr(rule: Rule, dims: object, partial: object) -> ValueError:
    return ValueError(
        f"{rule.name}: expected lists of mesh dimensions and a partial_status of "
        f"{', '.join(Reduction)}, not {dims} and {partial}"
    )


def _mesh_dims(entry: int | list[int]) -> list[int]:
    """Convert an entry of a `dims_mapping` to one of a `multi_dims_mapping`."""
    if isinstance(entry, list):
        return entry
    return [] if entry == -1 else [entry]


@lru_cache(_CACHE_SIZE)
def _read(text: str) -> tuple[list[list[int]], ProcessMesh | None, dict[int, str]]:
    """Return the fields of one of Paddle's attrs, parsed from its printed form."""
    shape, ids, names, dims, partial = _private.read_attr(text)
    return dims, _grid(tuple(shape), tuple(ids), tuple(names)) if shape else None, partial


@lru_cache
def _grid(shape: tuple[int, ...], ids: tuple[int, ...], names: tuple[str, ...]) -> ProcessMesh:
    return ProcessMesh(np.reshape(ids, shape), names if len({*names}) == len(shape) else None)


def _nested(rule: Rule, tensors: Sequence[Any]) -> list[Any]:
    """Check where the lists are. As in Paddle, a list of one spec may stand for that spec."""
    nested = list(tensors)
    for index, name in enumerate(rule.tensors):
        is_list = index < len(nested) and type(nested[index]) is _SpecList
        if is_list and name not in rule.lists and len(nested[index]) == 1:
            nested[index] = nested[index][0]
        elif index == len(nested) or is_list != (name in rule.lists):
            wanted = (f"a list for {name}" if name in rule.lists else name for name in rule.tensors)
            raise ValueError(f"{rule.name}: expected specs for {', '.join(wanted)} first")
    return nested


def _is_placeholder(rule: Rule, spec: Any) -> bool:
    """Return whether a spec is one of Paddle's ways to pass a scalar or an absent tensor."""
    if type(spec) is _SpecList:
        return False
    shape, dims, _ = spec
    return (shape == (0,) and (not dims or rule.name.endswith("_norm"))) or (
        not shape and len(dims) == 1
    )


def _answer(
    rule: Rule, backward: bool, sizes: tuple[int, ...], given: tuple[Any, ...], *attributes: Any
) -> tuple[list[Any], list[_AttrFields]]:
    count, mesh = len(rule.tensors), _mesh(sizes)
    tensors = _nested(rule, given)
    placeholders = [index for index, spec in enumerate(tensors) if _is_placeholder(rule, spec)]
    for index in placeholders:
        tensors[index] = (), (), tensors[index][2]
    if backward and rule.name == "c_embedding" and len(tensors) == 3:
        gradient = _embedding_gradient(rule, mesh, tensors)
        return [*map(_attr_fields, gradient.inputs)], [*map(_attr_fields, gradient.outputs)]
    shapes = [
        [list(spec[0]) for spec in item] if type(item) is _SpecList else list(item[0])
        for item in tensors[:count]
    ]
    # A generic rule's last tensor parameter is the list of outputs.
    input_count = count - 1 if rule.takes_outputs else count
    inputs, outputs = tensors[:input_count], _flat(tensors[input_count:])
    if len(tensors) > count and not backward:  # such as dropout's seed, which no rule looks at
        attributes = (*(DistTensorSpec(spec[0]) for spec in _flat(tensors[count:])), *attributes)
    call = lenient_call(rule, shapes, attributes, [spec[0] for spec in outputs if backward])
    reported = _private.REPORTED_OUTPUTS.get(rule.name, len(call.description.outputs))
    if backward:
        strategy = call.backward(mesh, _wanted(rule, call, outputs, reported))
    else:
        strategy = call.forward(mesh, [_sharding(rule, spec) for spec in _flat(inputs)])

    required: list[Any] = [*map(_attr_fields, strategy.inputs)]
    if not rule.lists:
        for index in placeholders:
            if index < count:  # it is answered with the one dimension that it came with
                required[index] = [[]], required[index][1]
    elif not rule.takes_outputs:
        rest = iter(required)
        required = [
            [next(rest) for _ in item] if type(item) is _SpecList else next(rest) for item in inputs
        ]
    absent: _AttrFields = [], {}  # for an output that Paddle's rule reports and the op lacks
    return required, [*map(_attr_fields, strategy.outputs), absent][:reported]


def _embedding_gradient(rule: Rule, mesh: Mesh, specs: Sequence[_FrozenSpec]) -> Strategy:
    """Paddle's backward rule of `c_embedding` is that of its gradient op, which sums over ids."""
    shapes = [spec[0] for spec in specs]
    ids: list[Factor] = [*range(len(shapes[1]))]
    if (len(shapes[0]), len(shapes[2])) != (2, len(ids) + 1):
        raise ValueError(f"{rule.name}: expected a table, ids and their rows, not {shapes}")
    shardings = [_sharding(rule, spec) for spec in specs]
    for sharding, shape in zip(shardings, shapes, strict=True):
        sharding.check(shape, mesh)
    description = Description(["vw", ids, [*ids, "w"]], ["vw"], dict.fromkeys(ids, Reduction.SUM))
    return Policy(heeds=[1, 0, 2]).forward(Operation(description, shapes), mesh, shardings)


_cached_answer = lru_cache(_CACHE_SIZE, typed=True)(_answer)


def _wanted(rule: Rule, call: Call, specs: Sequence[Any], reported: int) -> list[Sharding]:
    """Return the outputs' shardings. An output that is absent or unreported is replicated."""
    outputs = call.description.outputs
    if len(specs) not in (reported, len(outputs)):
        raise ValueError(f"{rule.name}: expected specs for {reported} outputs, not {len(specs)}")
    call.check_outputs([(-1,) * len(spec[0]) for spec in specs])  # Paddle ignores their sizes
    return [
        _sharding(rule, specs[index])
        if index < len(specs) and len(specs[index][0]) == len(dims)
        else Sharding.replicated(len(dims))
        for index, dims in enumerate(outputs)
    ]


def _flat(tensors: Sequence[Any]) -> list[Any]:
    return [spec for item in tensors for spec in (item if type(item) is _SpecList else [item])]


@lru_cache
def _mesh(sizes: tuple[int, ...]) -> Mesh:
    return Mesh(**{str(dim): size for dim, size in enumerate(sizes)})


def _sharding(rule: Rule, spec: _FrozenSpec) -> Sharding:
    _, dims, partial = spec
    try:
        return _named(dims, partial)
    except (TypeError, ValueError):
        raise _malformed_attr(rule, list(map(list, dims)), dict(partial)) from None


@lru_cache(_CACHE_SIZE)
def _named(dims: tuple[tuple[int, ...], ...], partial: tuple[tuple[int, str], ...]) -> Sharding:
    terms = frozenset((str(dim), Reduction(kind)) for dim, kind in partial)
    return Sharding(tuple(tuple(map(str, axes)) for axes in dims), terms)


@lru_cache(_CACHE_SIZE)
def _attr_fields(sharding: Sharding) -> _AttrFields:
    dims = [list(map(int, axes)) for axes in sharding.dims]
    return dims, {int(axis): str(kind) for axis, kind in sorted(sharding.partial)}


def _identity(mesh: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(mesh.shape), tuple(mesh.process_ids)
