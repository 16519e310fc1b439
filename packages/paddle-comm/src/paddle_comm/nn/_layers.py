"""The layers. Each holds this rank's shard of the weight that the serial layer would have."""

from functools import cache
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed.communication.group import Group
from paddle.jit.marker import unified
from paddle.nn import Layer, functional

from paddle_comm._calls import may_equal
from paddle_comm._communicator import Communicator
from paddle_comm._groups import model_parallel_group
from paddle_comm._private import is_lazy
from paddle_comm.nn._gradients import (
    copy_to_ranks,
    gather_from_ranks,
    reduce_from_ranks,
    scatter_to_ranks,
)

GroupLike = Group | Communicator | None


class ColumnParallelLinear(Layer):
    """A linear layer whose output features are divided among the ranks.

    Args:
        has_bias: As in fleet, there is none by default.
        gather_output: If false, give only this rank's features, as for a `RowParallelLinear`.
        fuse_matmul_bias: Accepted for fleet's sake, and ignored.
        mp_group: A group or a `Communicator`. By default, fleet's model-parallel group, or else
            all ranks.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Any = None,
        has_bias: bool | None = None,
        gather_output: bool = True,
        fuse_matmul_bias: bool = False,
        mp_group: GroupLike = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.communicator = communicator_for(mp_group)
        self.gather_output = gather_output
        check_divisible("out_features", out_features, self.communicator)
        self.weight = _create_shard(self, [in_features, out_features], 1, weight_attr)
        set_bias(self, _create_shard(self, [out_features], 0, is_bias=True) if has_bias else None)

    def forward(self, x: Tensor) -> Tensor:
        y = _add_bias(paddle.matmul(copy_to_ranks(x, self.communicator), self.weight), self.bias)
        return gather_from_ranks(y, self.communicator) if self.gather_output else y


class RowParallelLinear(Layer):
    """A linear layer whose input features are divided among the ranks. Its output is whole.

    Args:
        input_is_parallel: Whether the input has only this rank's features.
        fuse_matmul_bias: As for `ColumnParallelLinear`.
        mp_group: As for `ColumnParallelLinear`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Any = None,
        has_bias: bool = True,
        input_is_parallel: bool = False,
        fuse_matmul_bias: bool = False,
        mp_group: GroupLike = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.communicator = communicator_for(mp_group)
        self.input_is_parallel = input_is_parallel
        check_divisible("in_features", in_features, self.communicator)
        self.weight = _create_shard(self, [in_features, out_features], 0, weight_attr)
        set_bias(self, self.create_parameter([out_features], is_bias=True) if has_bias else None)

    def forward(self, x: Tensor) -> Tensor:
        if not self.input_is_parallel:
            x = scatter_to_ranks(x, self.communicator)
        return _add_bias(
            reduce_from_ranks(paddle.matmul(x, self.weight), self.communicator), self.bias
        )


class VocabParallelEmbedding(Layer):
    """An embedding whose rows are divided among the ranks, evenly or not. Its output is whole.

    Args:
        mp_group: As for `ColumnParallelLinear`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        weight_attr: Any = None,
        mp_group: GroupLike = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.communicator = communicator_for(mp_group)
        self.num_embeddings = num_embeddings
        self.padding_idx: int | None = None
        check_one_per_rank("num_embeddings", num_embeddings, self.communicator)
        self.weight = _create_shard(self, [num_embeddings, embedding_dim], 0, weight_attr)

    def forward(self, x: Tensor) -> Tensor:
        start, stop = _shard_bounds(self.num_embeddings, self.communicator)
        rows, mine = _to_local_ids(x, start, stop, self.num_embeddings)
        if self.padding_idx is not None:
            mine = mine & (x != self.padding_idx)
        found = functional.embedding(rows, self.weight)
        found = paddle.where(mine.unsqueeze(-1), found, paddle.zeros([], found.dtype))
        return reduce_from_ranks(found, self.communicator)


class ParallelCrossEntropy(Layer):
    """Softmax cross-entropy of logits whose classes are divided among the ranks, evenly or not.

    Gives each label's loss, with a last dimension of 1, and never gathers the logits.
    """

    def __init__(
        self, mp_group: GroupLike = None, name: str | None = None, ignore_index: int = -100
    ) -> None:
        super().__init__()
        self.communicator = communicator_for(mp_group)
        self.ignore_index = ignore_index

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        communicator = self.communicator
        logits = input if input.dtype == paddle.float64 else input.astype(paddle.float32)
        label = _as_column(label, logits)
        counted = label != self.ignore_index
        label = paddle.where(counted, label, paddle.zeros_like(label))
        width = paddle.shape(logits)[-1].astype(label.dtype)
        stops = communicator.all_gather(width).cumsum().astype(label.dtype)
        stop = stops[communicator.rank]
        columns, mine = _to_local_ids(label, stop - width, stop, stops[-1])

        peak = communicator.all_reduce(logits.detach().max(axis=-1, keepdim=True), "max")
        shifted = logits - peak
        zero = paddle.zeros([], logits.dtype)
        picked = paddle.where(mine, shifted.take_along_axis(columns, -1, broadcast=False), zero)
        parts = paddle.concat([shifted.exp().sum(axis=-1, keepdim=True), picked], axis=-1)
        total, picked = reduce_from_ranks(parts, communicator).split(2, axis=-1)
        return paddle.where(counted, total.log() - picked, zero)


def communicator_for(ranks: GroupLike) -> Communicator:
    """A group's layers share one communicator, which the first of them creates."""
    if isinstance(ranks, Communicator):
        return ranks
    return _shared(model_parallel_group() if ranks is None else ranks)


_shared = cache(Communicator)


def check_divisible(what: str, length: int, communicator: Communicator) -> None:
    if length % communicator.size:
        raise ValueError(
            f"{what} is {length}, which the {communicator.size} ranks cannot divide evenly. Pad "
            "it, or use another number of ranks."
        )


def check_one_per_rank(what: str, length: int, communicator: Communicator) -> None:
    if length < communicator.size:
        raise ValueError(f"{what} is {length}, which is fewer than the {communicator.size} ranks")


def shard_parameter(parameter: Any, axis: int, communicator: Communicator) -> None:
    """Cut a parameter down in place, so that it keeps its name, its settings and its ties."""
    start, stop = _shard_bounds(parameter.shape[axis], communicator)
    with paddle.no_grad():
        parameter.data = paddle.slice(parameter, [axis], [start], [stop]).clone()
    _mark_distributed(parameter, axis, communicator)


def set_bias(layer: Any, bias: Any) -> None:
    """Register even None, or `to_static` fails on a model with both kinds of one layer."""
    vars(layer).pop("bias", None)
    layer.add_parameter("bias", bias)


def _add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.astype(y.dtype)  # which differ under `auto_cast`


@unified
def _as_column(label: Tensor, logits: Tensor) -> Tensor:
    column = label.unsqueeze(-1) if label.ndim < logits.ndim else label
    if not may_equal(column.shape, [*logits.shape[:-1], 1]):
        raise ValueError(
            f"the logits {list(logits.shape)} need one class index a row, not labels of shape "
            f"{list(label.shape)}"
        )
    return column


def _create_shard(
    layer: Any, shape: list[int], axis: int, attr: Any = None, *, is_bias: bool = False
) -> Any:
    start, stop = _shard_bounds(shape[axis], layer.communicator)
    own_shape = [*shape[:axis], stop - start, *shape[axis + 1 :]]
    # Drawing the whole gives the serial layer's values, where shards of one seed would be equal.
    can_cut = paddle.in_dynamic_mode() and not is_lazy()
    parameter = layer.create_parameter(shape if can_cut else own_shape, attr, is_bias=is_bias)
    if list(parameter.shape) == own_shape:  # also after an `Assign` of the shard, as in fleet
        _mark_distributed(parameter, axis, layer.communicator)
    elif list(parameter.shape) == shape:
        shard_parameter(parameter, axis, layer.communicator)
    else:
        raise ValueError(
            f"weight_attr gave the shape {list(parameter.shape)}. Give the whole weight, {shape}, "
            f"or this rank's shard, {own_shape}."
        )
    return parameter


def _mark_distributed(parameter: Any, axis: int, communicator: Communicator) -> None:
    """Fleet's optimizers and checkpoints read these."""
    parameter.is_distributed = communicator.size > 1
    if communicator.size > 1:
        parameter.split_axis = axis


def _shard_bounds(length: int, communicator: Communicator) -> tuple[int, int]:
    rank, size = communicator.rank, communicator.size
    return length * rank // size, length * (rank + 1) // size


def _to_local_ids(ids: Tensor, start: Any, stop: Any, count: Any) -> tuple[Tensor, Tensor]:
    """Each id's index in this rank's span of the `count` ids, and whether it is there at all.

    An id that no rank has gets an index past the end, so that every rank raises.
    """
    mine, invalid = (ids >= start) & (ids < stop), (ids < 0) | (ids >= count)
    elsewhere = invalid.astype(ids.dtype) * paddle.maximum(ids, paddle.full([], count, ids.dtype))
    return paddle.where(mine, ids - start, elsewhere), mine
