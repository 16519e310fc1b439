# train.py
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, RowParallelLinear

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"mp_degree": dist.get_world_size()}
fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")

start = paddle.nn.initializer.Constant(0.1)
net = paddle.nn.Sequential(
    ColumnParallelLinear(4, 16, start, gather_output=False),
    paddle.nn.Tanh(),
    RowParallelLinear(16, 1, start, input_is_parallel=True),
)
optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(0.01, net.parameters()))
for _ in range(3):
    loss = net(paddle.ones([2, 4])).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
if dist.get_rank() == 0:
    print(f"loss {loss.item():.4f}")  # loss 0.2713
