"""Watches the ops of a twin's step, for one that looks across a tensor."""

from typing import Any

import torch
from torch import Tensor

from torch_optim_patch import _private
from torch_optim_patch._sharding.tree import flatten_tree, map_tensors

# Ops that only make, move or pick elements, and that ATen does not tag as pointwise.
_PLAIN = frozenset(
    """_to_copy _unsafe_view cat clone copy detach fill floor_divide index index_put lift_fresh
    masked_fill masked_select set stack where zero bernoulli normal uniform random exponential
    _fused_adam _fused_adamw _fused_sgd _fused_adagrad _record_function_enter_new""".split()  # noqa: SIM905
)
_FOREACH_REDUCTIONS = ("norm", "max", "powsum", "mm")
_READS = {"_local_scalar_dense": 1.0, "equal": False, "is_nonzero": True}


class OpTracer(_private.OpHook):
    """Also lets a step run on the meta device, where every number that it reads is 1."""

    def __init__(self) -> None:
        super().__init__(self._watch)
        self.first_reduction: str | None = None
        """The first op whose result depends on several elements."""
        self.is_random = False

    def _watch(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = op.name().partition("::")[2].partition(".")[0].rstrip("_")
        tensors = [
            it for it in flatten_tree({"": [args, kwargs]}).values() if isinstance(it, Tensor)
        ]
        self.is_random |= torch.Tag.nondeterministic_seeded in op.tags
        if any(it.numel() > 1 for it in tensors) and not _is_elementwise(op, name):
            self.first_reduction = self.first_reduction or name.lstrip("_")
        if name in _READS and tensors[0].is_meta:
            return _READS[name] if tensors[0].is_floating_point() else True
        return op(*args, **kwargs)


def without_randomness() -> _private.OpHook:
    """Within this, every random number is one constant, so shards draw what the whole would."""

    def run(op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        return map_tensors(lambda it: it.fill_(0.5), result) if is_random else result

    return _private.OpHook(run)


def _is_elementwise(op: Any, name: str) -> bool:
    if name.startswith("_foreach_"):
        return name.removeprefix("_foreach_") not in _FOREACH_REDUCTIONS
    if torch.Tag.pointwise in op.tags or op.is_view or torch.Tag.inplace_view in op.tags:
        return True
    # An in-place op may lack the tag that its functional form has.
    functional: Any = getattr(torch.ops.aten, name, None)
    forms = [getattr(functional, it) for it in functional.overloads()] if functional else []
    is_in_place = op.name().partition(".")[0].endswith("_")
    if is_in_place and any(torch.Tag.pointwise in form.tags for form in forms):
        return True
    return name in _PLAIN or name.endswith("_like") or name.startswith("new_")
