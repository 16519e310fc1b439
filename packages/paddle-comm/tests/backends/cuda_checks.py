"""A communicator with the CUDA kernels, against NumPy. The tensors are on the default device.

Under Paddle's launcher, `main` checks real GPUs.
"""

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_comm import Communicator, communication
from paddle_comm._backends.cuda.kernels import MAX_BYTES
from paddle_comm._backends.cuda.library import DTYPES

from ..tensors import assert_same, expected_sum, own_tensor, reference_reduce, values, widen

WITH_KERNELS = "CUDA kernels up to 8 MiB, then NCCL through Paddle"


def spy_on(communicator):
    """Return a list to which each later launch is appended."""
    endpoint, launches = communicator._gpu.kernels.endpoint, []
    launch = endpoint.launch

    def record(stream, work):
        launches.append(work)
        launch(stream, work)

    endpoint.launch = record
    return launches


def check_all_reduce(communicator):
    ranks = range(communicator.size)
    for dtype in DTYPES:
        for shape in (), (3, 7), (2, 3, 1001):
            tensor = own_tensor(shape, dtype)
            assert communicator.all_reduce(tensor) is tensor
            assert_same(tensor, expected_sum(ranks, shape, dtype), (dtype, shape))
    for view in lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[1:3]:
        tensor, expected = own_tensor((5, 7)), values(communicator.rank, (5, 7))
        communicator.all_reduce(view(tensor))
        view(expected)[...] = view(expected_sum(ranks, (5, 7)))
        assert_same(tensor, expected)


def check_norm(communicator):
    for dtype, view in ("float16", lambda x: x), ("float32", lambda x: x.T):
        arrays = [values(rank, (6, 6), dtype) for rank in range(communicator.size)]
        start, weights = values(99, (6, 6), dtype), values(98, (12,), dtype)
        tensor, residual = view(own_tensor((6, 6), dtype)), view(paddle.to_tensor(start))
        versions = tensor.inplace_version, residual.inplace_version
        communicator.all_reduce_rms_norm(tensor, residual, paddle.to_tensor(weights)[::2], 0.5)
        assert tensor.inplace_version > versions[0]
        assert residual.inplace_version > versions[1]
        added = view(reference_reduce([reference_reduce(arrays, dtype), start], dtype))
        assert_same(residual, added)
        x = added.astype("float64")
        norm = x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + 0.5) * weights[::2]
        np.testing.assert_allclose(widen(tensor.numpy(), dtype), norm, rtol=2**-10, atol=2**-24)
    assert communicator.counts["all_reduce_rms_norm"].bytes == 36 * (2 + 4)


def check_all_to_all(communicator):
    size, rank = communicator.size, communicator.rank
    for dtype in "float32", "bfloat16":
        shape = (3 * size, 21)
        blocks = [np.split(values(peer, shape, dtype), size)[rank] for peer in range(size)]
        assert_same(communicator.all_to_all(own_tensor(shape, dtype)), np.vstack(blocks))
        strided = paddle.to_tensor(values(rank, shape, dtype).T.copy()).T
        assert_same(communication.decode_alltoall_transpose(strided), np.hstack(blocks))
        tensor = own_tensor(shape, dtype)
        out = tensor.reshape([3, size * 21])  # It aliases the input.
        assert_same(communication.decode_alltoall_transpose(tensor, out), np.hstack(blocks))
    assert communicator.counts["all_to_all"].bytes == 3 * (3 * size * 21) * (4 + 2)


def check_to_static(communicator):
    def step(x):
        return communication.decode_alltoall_transpose(communicator.all_reduce(x * 2))

    size = communicator.size
    block = np.split(expected_sum(range(size), (size, 5)) * 2, size)[communicator.rank]
    result = paddle.jit.to_static(step, full_graph=True, backend=None)(own_tensor((size, 5)))
    assert_same(result, np.hstack([block] * size))
    assert communicator.counts["all_to_all"].bytes == size * 5 * 4


def check_what_goes_to_nccl(communicator):
    size, launches = communicator.size, spy_on(communicator)
    shots = 1 if size == 2 else 2
    cases = [
        (MAX_BYTES // 4, "float32", "sum", [shots]),
        (MAX_BYTES // 4 + 1, "float32", "sum", []),
        (0, "float32", "sum", []),
        (5, "float64", "sum", []),
        (5, "int32", "sum", []),
        (5, "float32", "max", []),
    ]
    for count, dtype, op, expected_shots in cases:
        launches.clear()
        tensor = communicator.all_reduce(paddle.ones([count], dtype), op)
        assert_same(tensor, np.full(count, size if op == "sum" else 1, dtype))
        assert [work.shots for work in launches] == expected_shots
    assert_same(communicator.all_gather(paddle.ones([1])), np.ones(size, "float32"))
    assert not launches


# Each check has the calls that it must count, and launch as kernels.
CHECKS = {
    "all_reduce": (check_all_reduce, {"all_reduce": 12}),
    "norm": (check_norm, {"all_reduce_rms_norm": 2}),
    "all_to_all": (check_all_to_all, {"all_to_all": 6}),
    "to_static": (check_to_static, {"all_reduce": 1, "all_to_all": 1}),
    "what_goes_to_nccl": (check_what_goes_to_nccl, None),
}


def run_check(name, communicator):
    """The communicator must be that of `use_custom_allreduce`, and still unused."""
    assert communicator.gpu_path == WITH_KERNELS
    assert not any(count.calls for count in communicator.counts.values())  # despite the self-check
    check, expected_calls = CHECKS[name]
    launches = spy_on(communicator)
    check(communicator)
    if expected_calls is not None:
        calls = {name: count.calls for name, count in communicator.counts.items() if count.calls}
        assert (calls, len(launches)) == (expected_calls, sum(expected_calls.values()))


def check_streams_and_graphs(communicator):
    from paddle.device.cuda.graphs import CUDAGraph

    ranks, shape = range(communicator.size), (64, 4096)
    paddle.device.synchronize()
    with paddle.device.stream_guard(paddle.device.Stream()):
        tensor, busy = own_tensor(shape), paddle.ones([4096, 4096])
        # It is ready only after a long matmul, which a kernel on another stream would overtake.
        late = tensor + (busy @ busy)[:64] * 0
        assert_same(communicator.all_reduce(late), expected_sum(ranks, shape))
    paddle.device.synchronize()

    tensor, graph = own_tensor(shape), CUDAGraph()
    with communication.capture_custom_allreduce():
        graph.capture_begin()
        result = communication.tensor_model_parallel_all_reduce(tensor * 2)
        graph.capture_end()
    for seed in range(1, 5):
        paddle.assign(own_tensor(shape, seed=seed), tensor)
        graph.replay()
        assert_same(result, expected_sum(ranks, shape, seed=seed) * 2)
    graph.reset()


def main():
    dist.init_parallel_env()
    for name in CHECKS:
        communication.use_custom_allreduce()
        run_check(name, communication._custom.communicator)
    check_streams_and_graphs(communication._custom.communicator)
    with Communicator(shared_memory=False) as plain:
        assert_same(plain.all_reduce(paddle.ones([3])), np.full(3, plain.size, "float32"))
    print("all right")
