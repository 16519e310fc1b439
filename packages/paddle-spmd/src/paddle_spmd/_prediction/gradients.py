"""How a gradient op is sharded, derived from the description of its forward op."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from paddle_spmd._graph import Op, Operand, Value, all_values, values_in
from paddle_spmd._inference.description import WHOLE, Description, Dim
from paddle_spmd._inference.operation import Operation, Strategy
from paddle_spmd._inference.policy import Policy
from paddle_spmd._prediction.execution import OpExecution, named_values
from paddle_spmd._prediction.quirks import quirk_of
from paddle_spmd._rules import RULES
from paddle_spmd._sharding import Reduction, Sharding

_Dims = Mapping[str, Sequence[Sequence[Dim]]]
"""For each operand and result by name, the dimensions of each of its tensors."""


class GradientRule:
    """A tensor's gradient has the tensor's factors, and is summed over the factors it lacks."""

    def __init__(
        self, op: Op, forward: Op, operation: Operation, slots: Sequence[Value | None]
    ) -> None:
        forward_description = operation.description
        self._op = op
        self._names = [name for name, _ in named_values(op.operands)]
        self._is_product = len(forward_description.linear) > 1 and bool(forward_description.reduced)
        whole = () if self._is_product else forward_description.reduced
        dims = _dims_by_name(forward, forward_description, slots)
        description = Description(
            list(_dims_of(op.operands, dims)),
            list(_dims_of(op.results, dims)),
            {factor: Reduction.SUM for factor in operation.sizes if factor not in whole},
            whole=[*forward_description.whole, *whole],
            even=forward_description.even,
            shunned=forward_description.shunned,
        )
        self._operation = Operation(description, [v.shape for v in all_values(op.operands)])

    def infer(self, forward: OpExecution, current: Sequence[Sharding]) -> Strategy:
        """Follow the incoming gradients' shardings. A product's contraction keeps its own."""
        name = self._op.name
        if name == "reshape_grad":
            return Strategy((forward["x"].after, forward["out"].after), (forward["x"].after,))
        if name == "concat_grad":  # it aligns the parts and the gradient, as if it joined them all
            joined = [index for index, own in enumerate(self._names) if own != "axis"]
            joining = replace(RULES["concat"].policy, heeds=joined)
            return joining.forward(self._operation, forward.mesh, current)
        incoming = [index for index, own in enumerate(self._names) if own.endswith("_grad")]
        preferred, considered = list(current), list(incoming)
        for index, own in enumerate(self._names):
            if self._is_product and own in forward.op.operands:
                preferred[index] = forward[own].after
                considered.append(index)
        policy = Policy(stacks=True, heeds=considered)
        required, produced = policy.forward(self._operation, forward.mesh, preferred)
        stays_partial = quirk_of(name).gradient_stays_partial
        if stays_partial or name == "expand_grad":
            kept = range(len(current)) if stays_partial else incoming
            required = tuple(
                replace(required_sharding, partial=current[index].partial)
                if index in kept
                else required_sharding
                for index, required_sharding in enumerate(required)
            )
        if stays_partial:
            produced = (replace(produced[0], partial=current[incoming[0]].partial),)
        return Strategy(required, produced)


def _dims_by_name(op: Op, description: Description, slots: Sequence[Value | None]) -> _Dims:
    """Match the described dimensions to names. A description also lists absent tensors."""
    inputs = [dims for dims, value in zip(description.inputs, slots, strict=True) if value]
    operands = [name for name, _ in named_values(op.operands)]
    results = [name for name, item in op.results.items() for _ in values_in(item) or [None]]
    found = defaultdict(list)
    for names, side in (operands, inputs), (results, description.outputs):
        for name, dims in zip(names, side, strict=False):
            found[name].append(dims)
    return found


def _dims_of(named: Mapping[str, Operand], dims: _Dims) -> Iterator[Sequence[Dim]]:
    for name, item in named.items():
        known = dims.get(name) or dims.get(name.removesuffix("_grad")) or []
        for index, value in enumerate(values_in(item)):
            fits = index < len(known) and len(known[index]) == len(value.shape)
            yield known[index] if fits else [WHOLE] * len(value.shape)
