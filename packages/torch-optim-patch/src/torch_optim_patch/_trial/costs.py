"""Counts what a step costs on this rank, in units that do not depend on the machine."""

import weakref
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from torch_optim_patch import _private
from torch_optim_patch._sharding.shard import local_tensor
from torch_optim_patch._sharding.tree import flatten_tree

_PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"}
_NOT_TRANSFERS = "wait_tensor", "wrap_tensor"


class StepCosts(_private.OpHook):
    """Counts the matrix products' FLOPs, the collectives, and the most new memory that is alive."""

    def __init__(self) -> None:
        super().__init__(self._count)
        self.flops = self.collectives = self.peak_bytes = self._bytes = 0

    def _count(self, op: Any, args: Any, kwargs: Any) -> Any:
        inputs = _tensors([args, kwargs])
        if any(isinstance(tensor, DTensor) for tensor in inputs):
            return NotImplemented
        result = op(*args, **kwargs)
        if op.name() in _PRODUCTS:
            self.flops += 2 * result.numel() * args[-1].shape[-2]
        if _private.is_collective(op) and not any(word in op.name() for word in _NOT_TRANSFERS):
            self.collectives += 1
        old = {id(tensor.untyped_storage()) for tensor in inputs if type(tensor) is not DTensor}
        for tensor in _tensors(result):
            if type(tensor) is Tensor and id(storage := tensor.untyped_storage()) not in old:
                self._bytes += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self._bytes)
        return result

    def _free(self, size: int) -> None:
        self._bytes -= size


def state_bytes(optimizer: Any) -> int:
    """Return the size of the optimizer's state on this rank."""
    return sum(local_tensor(t).nbytes for t in _tensors(list(optimizer.state.values())))


def _tensors(tree: Any) -> list[Tensor]:
    return [value for value in flatten_tree({"": tree}).values() if isinstance(value, Tensor)]
