"""A rule applied to some arguments, with its input checked."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from paddle_spmd._inference.description import Dim, factors_of
from paddle_spmd._inference.operation import Strategy
from paddle_spmd._rules import Rule, find_rule
from paddle_spmd._rules.shapes import AxisList, expect
from paddle_spmd._sharding import Mesh, Shape, Sharding, Spec

_PLAIN = frozenset({bool, int, float, str})
_INT_TYPES = frozenset({int})


def _is_int_list(value: object) -> bool:
    return type(value) is list and _INT_TYPES.issuperset(map(type, value))


_ATTRIBUTES: dict[object, tuple[str, Callable[[Any], bool]]] = {
    bool: ("a flag", lambda value: value in (False, True, None)),
    int: ("a whole number", lambda value: isinstance(value, int)),
    float: ("a number", lambda value: not isinstance(value, (str, list))),
    str: ("text", lambda value: isinstance(value, str)),
    Sequence[int]: ("a list of whole numbers", _is_int_list),
    AxisList: ("one axis or a list", lambda a: a is None or type(a) is int or _is_int_list(a)),
}
"""What an attribute with each annotation must be."""


class Call:
    """An op with its shapes and attributes, as `describe` gives it."""

    def __init__(self, rule: Rule, /, *arguments: Any, **attributes: Any) -> None:
        count = len(rule.tensors)
        if len(arguments) < count:
            raise ValueError(f"{rule.name}: expected shapes for {', '.join(rule.tensors)} first")
        self._rule = rule
        self._tensors = [
            _shapes(rule, name, tensor) if name in rule.lists else _shape(rule, name, tensor)
            for name, tensor in zip(rule.tensors, arguments, strict=False)
        ]
        positional = list(map(plain, arguments[count:]))
        keywords = attributes and {name: plain(value) for name, value in attributes.items()}
        _check_attributes(rule, positional, keywords)
        self._op = rule.bind(self._tensors, *positional, **keywords)
        self.description = self._op.description
        self.shapes = self._op.shapes
        """Of each input. A list of tensors has an entry for each."""

    @property
    def labels(self) -> list[str]:
        """The name of each input."""
        return self._rule.labels(self._tensors)[: len(self.shapes)]

    @property
    def output_shapes(self) -> list[Shape]:
        """As far as the description tells them: -1 where an output does not follow the inputs."""
        op = self.description
        sizes: dict[Any, int] = {}
        for dims, shape in zip(op.inputs, self.shapes, strict=True):
            for dim, size in zip(dims, shape, strict=True):
                if sizes.setdefault(dim, size) != size:
                    sizes[dim] = -1
        sizes = {**op.even, **sizes}
        unknown = set(op.whole)

        def size_of(dim: Dim) -> int:
            factors = factors_of(dim)
            if not factors or not unknown.isdisjoint(factors):
                return -1
            known = [sizes[dim]] if dim in sizes else [sizes.get(f, -1) for f in factors]
            return -1 if -1 in known else prod(known)

        return [tuple(map(size_of, dims)) for dims in op.outputs]

    def forward(self, mesh: Mesh, inputs: Sequence[Spec | Sharding | None]) -> Strategy:
        """Keep as much of the inputs' shardings as Paddle would. None is replicated."""
        shardings = self._checked(mesh, "input", inputs, self.shapes)
        return self._rule.policy.forward(self._op, mesh, shardings)

    def backward(self, mesh: Mesh, outputs: Sequence[Spec | Sharding | None]) -> Strategy:
        """Find shardings of the inputs that give the outputs', or as much of them as can be."""
        shapes = [(-1,) * len(dims) for dims in self.description.outputs]
        shardings = self._checked(mesh, "output", outputs, shapes)
        return self._rule.backward_policy.backward(self._op, mesh, shardings)

    def strategies(self, mesh: Mesh) -> list[Strategy]:
        """Every way to run the op shard by shard, whether or not Paddle would choose it."""
        return list(self._op.strategies(mesh))

    def check_outputs(self, shapes: Sequence[Shape]) -> None:
        """Raise ValueError unless the outputs can have these shapes. Later ones may be absent."""
        for index, (shape, own) in enumerate(zip(shapes, self.output_shapes, strict=False)):
            try:
                if shape != own and (shape or not index):
                    expect(f"output {index}", shape, own)
            except ValueError as error:
                raise ValueError(f"{self._rule.name}: {error}") from None

    def _checked(
        self, mesh: Mesh, side: str, specs: Sequence[Any], shapes: Sequence[Shape]
    ) -> list[Sharding]:
        name = self._rule.name
        if not isinstance(mesh, Mesh):
            raise ValueError(f"{name}: expected a mesh such as Mesh(dp=2), not {mesh!r}")
        if len(specs) != len(shapes):
            raise ValueError(f"{name}: expected {len(shapes)} {side} shardings, not {len(specs)}")
        shardings: list[Sharding] = []
        try:
            for spec, shape in zip(specs, shapes, strict=True):
                sharding = Sharding.replicated(len(shape)) if spec is None else Sharding.of(spec)
                sharding.check(shape, mesh)
                shardings.append(sharding)
        except ValueError as error:
            index = len(shardings)
            label = f" (in {self.labels[index]})" if side == "input" else ""
            raise ValueError(f"{name}: {side} {index}: {error}{label}") from None
        return shardings


def describe(name: str, /, *arguments: Any, **attributes: Any) -> Call:
    """Apply an op's rule to its arguments, in Paddle's order.

    A tensor is given as its shape, in which -1 is a size that is not known. An absent one is None.

    Raises:
        ValueError: There is no such rule, or the op does not take these arguments.
    """
    return Call(find_rule(name), *arguments, **attributes)


def plain(value: Any) -> Any:
    """With Python's own numbers and lists in place of NumPy's, and of other sequences."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, (list, tuple, range)):
        return list(value if _PLAIN.issuperset(map(type, value)) else map(plain, value))
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value


def _check_attributes(rule: Rule, positional: Sequence[Any], keywords: dict[str, Any]) -> None:
    for name, value in *zip(rule.attributes, positional, strict=False), *keywords.items():
        annotation = rule.annotations.get(name)
        if type(value) is not annotation and (check := _ATTRIBUTES.get(annotation)):
            wanted, fits = check
            if not fits(value):
                raise ValueError(f"{rule.name}: {name} must be {wanted}, not {value!r}")


def _shapes(rule: Rule, name: str, argument: Any) -> list[Shape]:
    if not isinstance(argument, list | tuple):
        raise ValueError(f"{rule.name}: {name} is a list of tensors, not {argument!r}")
    return [_shape(rule, name, item) for item in argument]


def _shape(rule: Rule, name: str, argument: Any) -> Shape:
    sizes = [] if argument is None else argument
    if (_is_int_list(sizes) or _is_int_list(sizes := plain(sizes))) and (
        not sizes or min(sizes) >= -1
    ):
        return tuple(sizes)
    raise ValueError(f"{rule.name}: {name} needs a shape of sizes from -1 up, not {argument!r}")
