"""One random query to a rule, and the simulation that judges an answer to it."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from paddle_spmd._inference.operation import Operation, Strategy
from paddle_spmd._rule_testing.draw import Draw
from paddle_spmd._rules import Rule
from paddle_spmd._sharding import Device, Mesh, Reduction, Shape, Sharding
from paddle_spmd._simulator import Array, VerificationError, assemble, distribute

Reference = Callable[..., Any]
Example = Callable[[Draw], Sequence[Any]]

_MAX_SHOWN = 80
"""The most characters of an array that a message shows."""
_TOLERANCE = 1e-7


@dataclass(frozen=True)
class Local:
    """What a reference implementation may know about the device that it runs on.

    `verify_rule` passes one to any reference that has a parameter named `local`. It is for ops
    whose kernel depends on its shard's position, or communicates.

    Example:
        ```python
        import numpy as np
        from paddle_spmd.rules import Description, rule, verify_rule

        @rule("add_position")
        def add_position(x, /):
            return Description(["i"], ["i"])

        def reference(x, *, local):
            return x + np.array(local.span(0, 0))

        verify_rule("add_position", reference, lambda draw: [draw.floats([draw.size()])], cases=30)
        ```
    """

    shapes: Sequence[Shape] | None
    """The shape of each output on this device, or None in the unsharded run."""
    _inputs: Sequence[Any]
    _boxes: Sequence[Sequence[range]]

    def span(self, index: int, dim: int) -> range:
        """Find the part of an input's dimension that this device holds.

        Args:
            index: The input's position, counting each tensor of a list.
            dim: The dimension.

        Returns:
            The positions in the full tensor.
        """
        return self._boxes[index][dim]

    def gathered(self, index: int, dim: int) -> Array:
        """Gather an input along one dimension, as a kernel that communicates would.

        Args:
            index: The input's position, counting each tensor of a list.
            dim: The dimension.

        Returns:
            The input, full along `dim` and sharded as before along the other dimensions.
        """
        box = [slice(span.start, span.stop) for span in self._boxes[index]]
        box[dim] = slice(None)
        return np.asarray(self._inputs[index][tuple(box)])


@dataclass(frozen=True, eq=False)
class Query:
    """A rule with its arguments, their shardings and the outputs of the unsharded run."""

    rule: Rule
    reference: Reference
    tensors: Sequence[Any]
    """For each tensor parameter: an array, a list of them, or None."""
    attributes: Sequence[Any]
    expected: Sequence[Array | None]
    mesh: Mesh
    inputs: Sequence[Sharding]
    outputs: Sequence[Sharding] | None
    """The wanted shardings in a backward query, and None in a forward one."""

    @classmethod
    def draw(
        cls,
        draw: Draw,
        rule: Rule,
        reference: Reference,
        example: Example,
        kinds: Sequence[Reduction],
        *,
        backward: bool,
    ) -> "Query":
        mesh, arguments = draw.mesh(), example(draw)
        tensors, attributes = arguments[: len(rule.tensors)], arguments[len(rule.tensors) :]
        arrays = _flat(tensors)
        unsharded = Local(None, arrays, [tuple(map(range, _shape(array))) for array in arrays])
        expected = _run(reference, tensors, attributes, unsharded)
        kinds = draw.choice([(), kinds])
        inputs = [draw.sharding(array, mesh, kinds) for array in arrays]
        query = cls(
            rule=rule,
            reference=reference,
            tensors=tensors,
            attributes=attributes,
            expected=expected,
            mesh=mesh,
            inputs=inputs,
            outputs=None,
        )
        query._check_outputs()
        if draw.flag():  # as in a model, where operands mostly agree or are not annotated
            agreed = query.answer()
            inputs[: len(agreed.inputs)] = [
                draw.choice([sharding, Sharding.replicated(len(sharding.dims)), sharding])
                for sharding in agreed.inputs
            ]
            summed = [{(axis, kinds[0]) for axis, _ in s.partial if kinds} for s in agreed.outputs]
            outputs = [
                Sharding(()) if array is None else Sharding(sharding.dims, frozenset(terms))
                for array, sharding, terms in zip(expected, agreed.outputs, summed, strict=True)
            ]
            return replace(query, outputs=outputs) if backward else query
        if backward:
            return replace(query, outputs=[draw.sharding(array, mesh, kinds) for array in expected])
        return query

    def _check_outputs(self) -> None:
        described = self.operation.description.outputs
        pairs = zip(described, self.expected, strict=False)
        if len(described) != len(self.expected) or any(
            array is not None and array.ndim != len(dims) for dims, array in pairs
        ):
            raise VerificationError(
                f"{self}: the rule describes the outputs {list(map(list, described))}, but they "
                f"have the shapes {list(map(list, self.output_shapes))}"
            )

    @property
    def arrays(self) -> list[Array | None]:
        return _flat(self.tensors)

    @property
    def shapes(self) -> list[Any]:
        """The shapes, nested as the tensors are."""
        return self.nest(list(map(_shape, self.arrays)))

    @property
    def output_shapes(self) -> list[Shape]:
        return list(map(_shape, self.expected))

    @cached_property
    def operation(self) -> Operation:
        return self.rule.bind(self.shapes, *self.attributes)

    def present(self, answer: Strategy) -> Strategy:
        """Return an answer without the shardings of absent tensors."""
        sides = zip(answer, (self.arrays, self.expected), strict=True)
        return Strategy(
            *(tuple(s for s, a in zip(*side, strict=False) if a is not None) for side in sides)
        )

    def nest(self, items: Sequence[Any]) -> list[Any]:
        """Group a flat list with an item for each tensor as the tensors are grouped."""
        rest = iter(items)
        return [
            [next(rest) for _ in tensor] if isinstance(tensor, list) else next(rest)
            for tensor in self.tensors
        ]

    def answer(self) -> Strategy:
        """Return the answer of this package's rule."""
        op = self.operation
        if self.outputs is None:
            return self.rule.policy.forward(op, self.mesh, self.inputs[: len(op.shapes)])
        return self.rule.backward_policy.backward(op, self.mesh, self.outputs)

    def fault(self, answer: Strategy) -> str | None:
        """Run the op on shards as the answer says. Return what is wrong, or None if nothing is."""
        try:
            self._simulate(answer)
        except VerificationError as error:
            return str(error)
        return None

    def _simulate(self, answer: Strategy) -> None:
        mesh, arrays = self.mesh, self.arrays
        required = answer.inputs + answer.outputs if self.rule.takes_outputs else answer.inputs
        _check_fit("input", required, arrays, mesh)
        _check_fit("output", answer.outputs, self.expected, mesh)
        rng = np.random.default_rng(0)
        shards = [
            None if array is None else distribute(array, required_sharding, mesh, rng)
            for array, required_sharding in zip(arrays, required, strict=True)
        ]

        def boxes(tensors: Sequence[Any], shardings: Sequence[Sharding], device: Device) -> Any:
            pairs = zip(tensors, shardings, strict=True)
            return [
                () if t is None else sharding.box(t.shape, mesh, device) for t, sharding in pairs
            ]

        results = {}
        for device in mesh.positions():
            shapes = [tuple(map(len, box)) for box in boxes(self.expected, answer.outputs, device)]
            local = Local(shapes, arrays, boxes(arrays, required, device))
            own = self.nest([shard and shard[device] for shard in shards])
            try:
                results[device] = _run(self.reference, own, self.attributes, local)
            except (ValueError, IndexError, ZeroDivisionError) as error:
                raise VerificationError(f"the op fails on a shard ({error})") from None
        for index, (expected, claim) in enumerate(zip(self.expected, answer.outputs, strict=True)):
            if any(len(result) != len(self.expected) for result in results.values()):
                raise VerificationError("a shard gives another number of outputs")
            if expected is None:
                continue
            given: Any = {device: result[index] for device, result in results.items()}
            for actual in assemble(given, claim, expected.shape, mesh):
                if not np.allclose(
                    actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True
                ):
                    raise VerificationError(
                        f"output {index} is {_show(actual)}, and should be {_show(expected)}"
                    )

    def __str__(self) -> str:
        arrays = self.arrays
        if self.outputs is None:
            operands = [
                f"{list(_shape(a))} as {s}" for a, s in zip(arrays, self.inputs, strict=True)
            ]
        else:
            operands = [str(list(_shape(array))) for array in arrays]
        shown = ["None" if a is None else text for a, text in zip(arrays, operands, strict=True)]
        call = f"{self.rule.name}({', '.join([*shown, *map(repr, self.attributes)])})"
        wanted = "" if self.outputs is None else f" back from {', '.join(map(str, self.outputs))}"
        return f"{call}{wanted} on {self.mesh}"


def _flat(tensors: Sequence[Any]) -> list[Any]:
    return [
        item for tensor in tensors for item in (tensor if isinstance(tensor, list) else [tensor])
    ]


def _shape(array: Array | None) -> Shape:
    return () if array is None else array.shape


def _show(array: Array) -> str:
    text = str(np.round(array.astype(float), 3).tolist()).replace(".0,", ",").replace(".0]", "]")
    return text if len(text) <= _MAX_SHOWN else f"{text[: _MAX_SHOWN - 3]}..."


def _check_fit(role: str, shardings: Sequence[Sharding], arrays: Sequence[Any], mesh: Mesh) -> None:
    if len(shardings) != len(arrays):
        raise VerificationError(f"it has {len(shardings)} {role}s, and the op has {len(arrays)}")
    for index, (sharding, array) in enumerate(zip(shardings, arrays, strict=True)):
        try:
            if array is not None:
                sharding.check(array.shape, mesh)
        except ValueError as error:
            raise VerificationError(f"{role} {index}: {error}") from None


@cache
def _takes_local(reference: Reference) -> bool:
    try:
        return "local" in inspect.signature(reference).parameters
    except ValueError:  # one of NumPy's compiled functions
        return False


def _run(
    reference: Reference, tensors: Sequence[Any], attributes: Sequence[Any], local: Local
) -> list[Array | None]:
    keywords = {"local": local} if _takes_local(reference) else {}
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)  # such as the mean of an empty shard
        result = reference(*tensors, *attributes, **keywords)
    results = result if isinstance(result, list | tuple) else [result]
    return [None if item is None else np.asarray(item) for item in results]
