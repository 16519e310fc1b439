"""Ops that are right in dynamic mode, and fail in a static program."""

from paddle_spmd._prediction.context import Idiom
from paddle_spmd._prediction.execution import OpExecution
from paddle_spmd._prediction.hazards.registry import CRASH, WRONG, hazard

_STAY_DYNAMIC = "Do not compile the model, and plan it with dynamic=True or --dynamic."


@hazard(
    "bicubic_interp bilinear_interp linear_interp nearest_interp trilinear_interp pad_grad",
    CRASH,
    "Paddle cannot put it in a static program, even on replicated tensors",
    _STAY_DYNAMIC,
    with_no_rule=True,
)
def _unbuildable(execution: OpExecution) -> bool:
    return not execution.dynamic


@hazard(
    "index_put", CRASH, "in a static program, its rule takes only vectors of indices", _STAY_DYNAMIC
)
def _index_matrix(execution: OpExecution) -> bool:
    return not execution.dynamic and any(
        len(port.value.shape) != 1 for port in execution.all("indices")
    )


@hazard(
    "concat_grad stack_grad",
    WRONG,
    "a part was resharded to match the others, and a static program does not reshard its gradient "
    "back",
    "Shard the parts alike, or stay in dynamic mode.",
)
def _unmoved_gradient(execution: OpExecution) -> bool:
    return not execution.dynamic and any(
        port.before.dims != port.after.dims for port in execution.results
    )


@hazard(
    "add_grad",
    CRASH,
    "a sharded bias is added to a row-parallel product that has a transposed operand, and a static "
    "program cannot differentiate that product",
    "Replicate the bias, or transpose the operand before the product.",
)
def _scattered_product(execution: OpExecution) -> bool:
    forward = execution.forward
    if execution.dynamic or not forward or forward.context.idiom is not Idiom.TRANSPOSED_PRODUCT:
        return False
    return any(port.kinds and port.before.dims != port.after.dims for port in forward.operands)
