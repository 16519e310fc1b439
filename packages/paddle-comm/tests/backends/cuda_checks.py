"""A communicator with the CUDA kernels, against NumPy. The tensors are on the default device.

Under Paddle's launcher, `main` checks real GPUs.
"""

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_comm import Communicator, communication
from paddle_comm._backends.cuda.kernels import MAX_BYTES
from paddle_comm._backends.cuda.library import DTYPES

from ..tensors import assert_same, expected_sum, mine, total, values, widen

WITH_KERNELS = "CUDA kernels up to 8 MiB, then NCCL through Paddle"


def spy_on(communicator):
    """Gives a list that grows by each launch."""
    endpoint, launches = communicator._gpu.kernels.endpoint, []
    launch = endpoint.launch
    endpoint.launch = lambda stream, work: launches.append(work) or launch(stream, work)
    return launches


def check_all_reduce(communicator):
    ranks = range(communicator.size)
    for dtype in DTYPES:
        for shape in (), (3, 7), (2, 3, 1001):
            tensor = mine(shape, dtype)
            assert communicator.all_reduce(tensor) is tensor
            assert_same(tensor, expected_sum(ranks, shape, dtype), (dtype, shape))
    for view in lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[1:3]:
        tensor, expected = mine((5, 7)), values(communicator.rank, (5, 7))
        communicator.all_reduce(view(tensor))
        view(expected)[...] = view(expected_sum(ranks, (5, 7)))
        assert_same(tensor, expected)


def check_norm(communicator):
    for dtype, view in ("float16", lambda x: x), ("float32", lambda x: x.T):
        arrays = [values(rank, (6, 6), dtype) for rank in range(communicator.size)]
        start, weights = values(99, (6, 6), dtype), values(98, (12,), dtype)
        tensor, residual = view(mine((6, 6), dtype)), view(paddle.to_tensor(start))
        versions = tensor.inplace_version, residual.inplace_version
        communicator.all_reduce_rms_norm(tensor, residual, paddle.to_tensor(weights)[::2], 0.5)
        assert tensor.inplace_version > versions[0]
        assert residual.inplace_version > versions[1]
        added = view(total([total(arrays, dtype), start], dtype))
        assert_same(residual, added)
        x = added.astype("float64")
        norm = x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + 0.5) * weights[::2]
        np.testing.assert_allclose(widen(tensor.numpy(), dtype), norm, rtol=2**-10, atol=2**-24)


def check_all_to_all(communicator):
    """The communicator must be that of `use_custom_allreduce`."""
    size, rank = communicator.size, communicator.rank
    for dtype in "float32", "bfloat16":
        shape = (3 * size, 21)
        blocks = [np.split(values(it, shape, dtype), size)[rank] for it in range(size)]
        assert_same(communicator.all_to_all(mine(shape, dtype)), np.vstack(blocks))
        strided = paddle.to_tensor(values(rank, shape, dtype).T.copy()).T
        assert_same(communication.decode_alltoall_transpose(strided), np.hstack(blocks))
        tensor = mine(shape, dtype)
        out = tensor.reshape([3, size * 21])  # which aliases the input
        assert_same(communication.decode_alltoall_transpose(tensor, out), np.hstack(blocks))


def check_to_static(communicator):
    def step(x):
        return communication.decode_alltoall_transpose(communicator.all_reduce(x * 2))

    size = communicator.size
    block = np.split(expected_sum(range(size), (size, 5)) * 2, size)[communicator.rank]
    result = paddle.jit.to_static(step, full_graph=True, backend=None)(mine((size, 5)))
    assert_same(result, np.hstack([block] * size))


def check_what_goes_to_nccl(communicator):
    size, launches = communicator.size, spy_on(communicator)
    cases = [
        (MAX_BYTES // 4, "float32", "sum", 1),
        (MAX_BYTES // 4 + 1, "float32", "sum", 0),
        (0, "float32", "sum", 0),
        (5, "float64", "sum", 0),
        (5, "int32", "sum", 0),
        (5, "float32", "max", 0),
    ]
    for count, dtype, op, launched in cases:
        launches.clear()
        tensor = communicator.all_reduce(paddle.ones([count], dtype), op)
        assert_same(tensor, np.full(count, size if op == "sum" else 1, dtype))
        assert [work.shots for work in launches] == [1 if size == 2 else 2] * launched
    assert_same(communicator.all_gather(paddle.ones([1])), np.ones(size, "float32"))
    assert not launches


def check_everything(communicator):
    assert communicator.gpu_path == WITH_KERNELS
    assert not any(count.calls for count in communicator.counts.values())  # despite the self-check
    launches = spy_on(communicator)
    for check in check_all_reduce, check_norm, check_all_to_all, check_to_static:
        check(communicator)
    assert len(launches) == sum(count.calls for count in communicator.counts.values())
    size = communicator.size
    assert communicator.counts["all_to_all"] == (7, 3 * (3 * size * 21) * (4 + 2) + size * 5 * 4)
    assert communicator.counts["all_reduce_rms_norm"] == (2, 36 * (2 + 4))
    check_what_goes_to_nccl(communicator)


def check_streams_and_graphs(communicator):
    from paddle.device.cuda.graphs import CUDAGraph

    ranks, shape = range(communicator.size), (64, 4096)
    paddle.device.synchronize()
    with paddle.device.stream_guard(paddle.device.Stream()):
        tensor, busy = mine(shape), paddle.ones([4096, 4096])
        # It is ready only after a long matmul, which a kernel on another stream would overtake.
        late = tensor + (busy @ busy)[:64] * 0
        assert_same(communicator.all_reduce(late), expected_sum(ranks, shape))
    paddle.device.synchronize()

    tensor, graph = mine(shape), CUDAGraph()
    with communication.capture_custom_allreduce():
        graph.capture_begin()
        result = communication.tensor_model_parallel_all_reduce(tensor * 2)
        graph.capture_end()
    for seed in range(1, 5):
        paddle.assign(mine(shape, seed=seed), tensor)
        graph.replay()
        assert_same(result, expected_sum(ranks, shape, seed=seed) * 2)
    graph.reset()


def main():
    dist.init_parallel_env()
    communication.use_custom_allreduce()
    communicator = communication._custom.communicator
    check_everything(communicator)
    check_streams_and_graphs(communicator)
    with Communicator(shared_memory=False) as plain:
        assert_same(plain.all_reduce(paddle.ones([3])), np.full(3, plain.size, "float32"))
    print("all right")
