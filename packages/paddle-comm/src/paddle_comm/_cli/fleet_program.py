"""Trains a small model with fleet's tensor parallelism, beside the serial model.

This is a plain Paddle program, which stock Paddle can run only on GPUs.
"""

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel

STEPS = 4


def train(model: nn.Layer, loss_of: nn.Layer, ids: paddle.Tensor) -> list[float]:
    """Teach the model to predict each token's successor, and return each step's loss."""
    optimizer, losses = paddle.optimizer.SGD(2.0, model.parameters()), []
    inputs, labels = ids[:, :-1].contiguous(), ids[:, 1:].contiguous()
    for _ in range(STEPS):
        loss = loss_of(model(inputs), labels).mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    rank, size = paddle.distributed.get_rank(), paddle.distributed.get_world_size()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"mp_degree": size}
    fleet.init(is_collective=True, strategy=strategy)

    paddle.seed(0)
    vocabulary, width = 16 * size, 32
    ids = paddle.randint(0, vocabulary, [4, 9])
    serial = nn.Sequential(
        nn.Embedding(vocabulary, width),
        nn.Linear(width, 32 * size),
        nn.GELU(),
        nn.Linear(32 * size, width),
        nn.Linear(width, vocabulary),
    )
    parallel = nn.Sequential(
        meta_parallel.VocabParallelEmbedding(vocabulary, width),
        meta_parallel.ColumnParallelLinear(width, 32 * size, has_bias=True, gather_output=False),
        nn.GELU(),
        meta_parallel.RowParallelLinear(32 * size, width, input_is_parallel=True),
        meta_parallel.ColumnParallelLinear(width, vocabulary, has_bias=True, gather_output=False),
    )
    for whole, shard in zip(serial.parameters(), parallel.parameters(), strict=True):
        part = whole.split(size, shard.split_axis)[rank] if shard.is_distributed else whole
        shard.set_value(part.numpy())

    serial_losses = train(serial, nn.CrossEntropyLoss(), ids)
    losses = train(fleet.distributed_model(parallel), meta_parallel.ParallelCrossEntropy(), ids)
    if rank == 0:
        for loss, serial_loss in zip(losses, serial_losses, strict=True):
            print(f"loss {loss:.5f} on {size} ranks, and {serial_loss:.5f} serially")
