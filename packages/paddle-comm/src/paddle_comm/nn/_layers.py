"""The layers. Each holds this rank's shard of the weight that the serial layer would have."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.jit.marker import unified
from paddle.nn import Layer, functional

from paddle_comm._calls import shapes_match
from paddle_comm.nn._gradients import (
    copy_to_ranks,
    gather_from_ranks,
    reduce_from_ranks,
    scatter_to_ranks,
)
from paddle_comm.nn._parameters import (
    GroupLike,
    check_divisible,
    check_one_per_rank,
    communicator_for,
    create_shard,
    set_bias,
    shard_bounds,
)


class ColumnParallelLinear(Layer):
    """A linear layer whose output features are sharded among the ranks.

    Args:
        in_features: The number of input features.
        out_features: The number of output features over all ranks.
        weight_attr: The weight's `ParamAttr` or initializer. It may assign either the full weight
            or this rank's shard.
        has_bias: Whether to add a bias, which is also sharded. As in fleet, the default is none.
        gather_output: If false, return only this rank's features, as a following
            `RowParallelLinear` needs.
        fuse_matmul_bias: Ignored, and accepted for compatibility with fleet.
        mp_group: A group or a `Communicator`. The default is fleet's model-parallel group, or else
            all ranks.
        name: Ignored, and accepted for compatibility with fleet.

    Attributes:
        communicator: The `Communicator` of the layer's collectives.
        gather_output: Whether the output has all features.
        weight: This rank's columns of the weight.

    Raises:
        ValueError: The ranks cannot divide `out_features` evenly, or `weight_attr` assigns a value
            of the wrong shape.

    Example:
        ```python
        import paddle
        import paddle_comm.nn

        paddle.distributed.init_parallel_env()  # on two ranks
        layer = paddle_comm.nn.ColumnParallelLinear(4, 6)
        print(list(layer.weight.shape))  # [4, 3]
        print(list(layer(paddle.ones([1, 4])).shape))  # [1, 6]
        ```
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
        self.weight = create_shard(self, [in_features, out_features], axis=1, attr=weight_attr)
        bias = create_shard(self, [out_features], axis=0, is_bias=True) if has_bias else None
        set_bias(self, bias)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer. Every rank must call this.

        Args:
            x: The replicated input, of shape `[..., in_features]`.

        Returns:
            All output features if `gather_output` is set, and otherwise this rank's shard of them.

        Raises:
            CommError: The collective failed.
        """
        y = _add_bias(paddle.matmul(copy_to_ranks(x, self.communicator), self.weight), self.bias)
        return gather_from_ranks(y, self.communicator) if self.gather_output else y


class RowParallelLinear(Layer):
    """A linear layer whose input features are sharded among the ranks. Its output is replicated.

    Args:
        in_features: The number of input features over all ranks.
        out_features: The number of output features.
        weight_attr: The weight's `ParamAttr` or initializer. It may assign either the full weight
            or this rank's shard.
        has_bias: Whether to add a bias, which is replicated and added after the sum.
        input_is_parallel: Whether the input has only this rank's features.
        fuse_matmul_bias: Ignored, and accepted for compatibility with fleet.
        mp_group: A group or a `Communicator`. The default is fleet's model-parallel group, or else
            all ranks.
        name: Ignored, and accepted for compatibility with fleet.

    Attributes:
        communicator: The `Communicator` of the layer's collectives.
        input_is_parallel: Whether the input has only this rank's features.
        weight: This rank's rows of the weight.

    Raises:
        ValueError: The ranks cannot divide `in_features` evenly, or `weight_attr` assigns a value
            of the wrong shape.

    Example:
        ```python
        import paddle
        from paddle_comm.nn import ColumnParallelLinear, RowParallelLinear

        paddle.distributed.init_parallel_env()  # on two ranks
        up = ColumnParallelLinear(4, 16, gather_output=False)
        down = RowParallelLinear(16, 4, input_is_parallel=True)
        print(list(down.weight.shape))  # [8, 4]
        print(list(down(up(paddle.ones([1, 4]))).shape))  # [1, 4]
        ```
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
        self.weight = create_shard(self, [in_features, out_features], axis=0, attr=weight_attr)
        set_bias(self, self.create_parameter([out_features], is_bias=True) if has_bias else None)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer. Every rank must call this.

        Args:
            x: This rank's shard of the input features if `input_is_parallel` is set, and otherwise
                the replicated input.

        Returns:
            The replicated output, of shape `[..., out_features]`.

        Raises:
            CommError: The collective failed.
        """
        if not self.input_is_parallel:
            x = scatter_to_ranks(x, self.communicator)
        y = reduce_from_ranks(paddle.matmul(x, self.weight), self.communicator)
        return _add_bias(y, self.bias)


class VocabParallelEmbedding(Layer):
    """An embedding whose rows are sharded among the ranks. Its output is replicated.

    Args:
        num_embeddings: The number of rows over all ranks. It need not divide evenly.
        embedding_dim: The length of each row.
        weight_attr: The weight's `ParamAttr` or initializer. It may assign either the full weight
            or this rank's shard.
        mp_group: A group or a `Communicator`. The default is fleet's model-parallel group, or else
            all ranks.
        name: Ignored, and accepted for compatibility with fleet.

    Attributes:
        communicator: The `Communicator` of the layer's collectives.
        num_embeddings: The number of rows over all ranks.
        padding_idx: The id whose output is zeros, or None. `shard` copies it from an `Embedding`.
        weight: This rank's rows of the table.

    Raises:
        ValueError: There are fewer rows than ranks, or `weight_attr` assigns a value of the wrong
            shape.

    Example:
        ```python
        import paddle
        import paddle_comm.nn

        paddle.distributed.init_parallel_env()  # on two ranks
        embedding = paddle_comm.nn.VocabParallelEmbedding(10, 4)
        print(list(embedding.weight.shape))  # [5, 4]
        print(list(embedding(paddle.to_tensor([0, 9, 3])).shape))  # [3, 4]
        ```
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
        self.weight = create_shard(self, [num_embeddings, embedding_dim], axis=0, attr=weight_attr)

    def forward(self, x: Tensor) -> Tensor:
        """Look up ids. Every rank must call this.

        Args:
            x: Integer ids of any shape, which are the same on every rank.

        Returns:
            The replicated embeddings, of shape `[*x.shape, embedding_dim]`.

        Raises:
            CommError: The collective failed.
            ValueError: An id is out of range. Every rank raises this.
        """
        start, stop = shard_bounds(self.num_embeddings, self.communicator)
        rows, is_local = _to_local_ids(x, start, stop, self.num_embeddings)
        if self.padding_idx is not None:
            is_local = is_local & (x != self.padding_idx)
        vectors = functional.embedding(rows, self.weight)
        vectors = paddle.where(is_local.unsqueeze(-1), vectors, paddle.zeros([], vectors.dtype))
        return reduce_from_ranks(vectors, self.communicator)


class ParallelCrossEntropy(Layer):
    """Softmax cross-entropy of logits whose classes are sharded among the ranks.

    The shards need not be equal, and the logits are never gathered.

    Args:
        mp_group: A group or a `Communicator`. The default is fleet's model-parallel group, or else
            all ranks.
        name: Ignored, and accepted for compatibility with fleet.
        ignore_index: The label whose loss is zero.

    Attributes:
        communicator: The `Communicator` of the layer's collectives.
        ignore_index: The label whose loss is zero.

    Example:
        ```python
        import paddle
        import paddle_comm.nn

        paddle.distributed.init_parallel_env()  # on two ranks
        logits = paddle.zeros([1, 2])  # this rank's two of the four classes
        loss = paddle_comm.nn.ParallelCrossEntropy()(logits, paddle.to_tensor([3]))
        print(round(loss.item(), 3))  # 1.386
        ```
    """

    def __init__(
        self, mp_group: GroupLike = None, name: str | None = None, ignore_index: int = -100
    ) -> None:
        super().__init__()
        self.communicator = communicator_for(mp_group)
        self.ignore_index = ignore_index

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        """Compute each label's loss. Every rank must call this.

        Args:
            input: This rank's shard of the logits, with the classes in the last dimension.
            label: Class indices over all ranks, of shape `[...]` or `[..., 1]`.

        Returns:
            The replicated losses, of shape `[..., 1]`. They are float32, unless `input` is float64.

        Raises:
            CommError: A collective failed.
            ValueError: `label` has the wrong shape. For a label that is out of range, every rank
                raises Paddle's own `ValueError` or `IndexError`.
        """
        communicator = self.communicator
        logits = input if input.dtype == paddle.float64 else input.astype(paddle.float32)
        label = _as_column(label, logits)
        is_counted = label != self.ignore_index
        label = paddle.where(is_counted, label, paddle.zeros_like(label))

        # Find this rank's range of classes.
        width = paddle.shape(logits)[-1].astype(label.dtype)
        stops = communicator.all_gather(width).cumsum().astype(label.dtype)
        stop = stops[communicator.rank]
        columns, is_local = _to_local_ids(label, stop - width, stop, stops[-1])

        # The loss is log(sum(exp(logits))) - logits[label]. One all-reduce sums both terms.
        maximum = communicator.all_reduce(logits.detach().max(axis=-1, keepdim=True), "max")
        shifted = logits - maximum
        zero = paddle.zeros([], logits.dtype)
        target = paddle.where(is_local, shifted.take_along_axis(columns, -1, broadcast=False), zero)
        terms = paddle.concat([shifted.exp().sum(axis=-1, keepdim=True), target], axis=-1)
        sum_exp, target = reduce_from_ranks(terms, communicator).split(2, axis=-1)
        return paddle.where(is_counted, sum_exp.log() - target, zero)


def _add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    # The two dtypes differ under `auto_cast`.
    return y if bias is None else y + bias.astype(y.dtype)


@unified
def _as_column(label: Tensor, logits: Tensor) -> Tensor:
    column = label.unsqueeze(-1) if label.ndim < logits.ndim else label
    if not shapes_match(column.shape, [*logits.shape[:-1], 1]):
        raise ValueError(
            f"the logits {list(logits.shape)} need one class index a row, not labels of shape "
            f"{list(label.shape)}"
        )
    return column


def _to_local_ids(ids: Tensor, start: Any, stop: Any, count: Any) -> tuple[Tensor, Tensor]:
    """Return each id's index in this rank's shard of `count` ids, and a mask of the local ids.

    Another rank's id gets the index 0. An invalid id gets an index past the end, so that the lookup
    raises on every rank.
    """
    is_local = (ids >= start) & (ids < stop)
    is_invalid = (ids < 0) | (ids >= count)
    past_the_end = paddle.maximum(ids, paddle.full([], count, ids.dtype))
    other_index = paddle.where(is_invalid, past_the_end, paddle.zeros_like(ids))
    return paddle.where(is_local, ids - start, other_index), is_local
