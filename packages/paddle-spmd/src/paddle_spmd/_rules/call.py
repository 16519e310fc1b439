"""Applies a rule to a user's arguments, after checking them."""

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
"""For each annotation: the words for what an attribute must be, and a test of that."""


class Call:
    """An op with its shapes and attributes, whose shardings can be inferred. `describe` makes one.

    Attributes:
        description: How the op's dimensions correspond.
        shapes: The shape of each input. A list of tensors has an entry for each tensor.
    """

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

    @property
    def labels(self) -> list[str]:
        """The name of each input."""
        return self._rule.labels(self._tensors)[: len(self.shapes)]

    @property
    def output_shapes(self) -> list[Shape]:
        """The shape of each output, with -1 for a size that the description does not determine."""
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
        """Infer a strategy from the inputs' shardings, keeping as much of them as Paddle would.

        Args:
            mesh: The devices.
            inputs: The sharding or spec of each input. None means replicated.

        Returns:
            The shardings that the inputs must be resharded to, and those of the outputs.

        Raises:
            ValueError: The number of shardings is wrong, or one does not fit its tensor or the
                mesh.

        Example:
            ```python
            from paddle_spmd import Mesh
            from paddle_spmd.rules import describe

            softmax = describe("softmax", (8, 16), axis=-1)
            print(softmax.forward(Mesh(dp=2, mp=4), [("dp", "mp")]))  # [dp, -] -> [dp, -]
            ```
        """
        shardings = self._checked(mesh, "input", inputs, self.shapes)
        return self._rule.policy.forward(self._op, mesh, shardings)

    def backward(self, mesh: Mesh, outputs: Sequence[Spec | Sharding | None]) -> Strategy:
        """Infer a strategy that produces the outputs' shardings, or as much of them as it can.

        Args:
            mesh: The devices.
            outputs: The wanted sharding or spec of each output. None means replicated.

        Returns:
            The shardings that the inputs need, and those that the outputs then have.

        Raises:
            ValueError: The number of shardings is wrong, or one does not fit its tensor or the
                mesh.

        Example:
            ```python
            from paddle_spmd import Mesh
            from paddle_spmd.rules import describe

            matmul = describe("matmul", (8, 16), (16, 4))
            print(matmul.backward(Mesh(mp=2), [(None, "mp")]))  # [-, -], [-, mp] -> [-, mp]
            ```
        """
        shapes = [(-1,) * len(dims) for dims in self.description.outputs]
        shardings = self._checked(mesh, "output", outputs, shapes)
        return self._rule.backward_policy.backward(self._op, mesh, shardings)

    def strategies(self, mesh: Mesh) -> list[Strategy]:
        """List every sound way to run the op on shards, whether or not Paddle would choose it.

        Args:
            mesh: The devices.

        Returns:
            The strategies, starting with the fully replicated one.
        """
        return list(self._op.strategies(mesh))

    def check_outputs(self, shapes: Sequence[Shape]) -> None:
        """Check that the op's outputs can have these shapes.

        Args:
            shapes: The shape of each output. Any but the first may be `()` or left out, for an
                absent output.

        Raises:
            ValueError: A shape differs from the one that the description implies.
        """
        for index, (shape, own) in enumerate(zip(shapes, self.output_shapes, strict=False)):
            try:
                is_absent = index > 0 and not shape
                if shape != own and not is_absent:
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
    """Apply an op's rule to its shapes and attributes.

    Args:
        name: The op's name in Paddle, such as `matmul`.
        *arguments: The op's arguments in Paddle's order. A tensor is given as its shape, in which
            -1 is an unknown size. An absent tensor is None, and a list of tensors is a list of
            shapes.
        **attributes: Further attributes, by Paddle's names.

    Returns:
        The call, from which shardings can be inferred.

    Raises:
        ValueError: There is no such rule, or the op does not take these arguments.

    Example:
        ```python
        from paddle_spmd import Mesh
        from paddle_spmd.rules import describe

        matmul = describe("matmul", (8, 16), (16, 4))
        strategy = matmul.forward(Mesh(dp=2, mp=4), [("dp", "mp"), ("mp", None)])
        print(strategy.outputs[0])  # [dp, -] + partial sum on mp
        ```
    """
    return Call(find_rule(name), *arguments, **attributes)


def plain(value: Any) -> Any:
    """Convert NumPy's numbers and arrays, tuples and ranges to Python's numbers and lists."""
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
    is_valid = _is_int_list(sizes)
    if not is_valid:  # it may still be a tuple, or hold NumPy's integers
        sizes = plain(sizes)
        is_valid = _is_int_list(sizes)
    if is_valid and (not sizes or min(sizes) >= -1):
        return tuple(sizes)
    raise ValueError(f"{rule.name}: {name} needs a shape of sizes from -1 up, not {argument!r}")
