"""Times the dtypes, the fused norm, more ranks than cores, and ranks on two hosts."""

from functools import partial

from paddle_comm._cli import bench
from paddle_comm._trial.ranks import run_ranks

KIB, MIB = 1 << 10, 1 << 20


def zeros(size, dtype="float32"):
    import paddle

    return paddle.zeros([size // paddle.zeros([], dtype).element_size()], dtype)


def timed(make_calls):
    import paddle_comm
    from paddle_comm._trial.timing import time_interleaved

    communicator = paddle_comm.Communicator()
    return time_interleaved(make_calls(communicator), communicator)


def each_float_dtype(size, communicator):
    dtypes = "float32", "float16", "bfloat16"
    return {dtype: partial(communicator.all_reduce, zeros(size, dtype)) for dtype in dtypes}


def rms_norm(rows, communicator):
    import paddle
    from paddle.incubate.nn.functional import fused_rms_norm

    x, residual, weight = paddle.zeros([rows, 4096]), paddle.randn([rows, 4096]), zeros(4 * 4096)

    def plain_ops():
        total = communicator.all_reduce(x) + residual
        return total * paddle.rsqrt(total.square().mean(-1, keepdim=True) + 1e-6) * weight

    calls = {
        "fused": partial(communicator.all_reduce_rms_norm, x, residual, weight),
        "all_reduce, then plain ops": plain_ops,
    }
    if "avx512" in communicator.path:  # Paddle's kernel crashes without AVX-512.
        calls["all_reduce, then Paddle's fused_rms_norm"] = lambda: fused_rms_norm(
            communicator.all_reduce(x), weight, None, 1e-6, 1, residual=residual
        )
    return calls


def each_collective(size, communicator):
    from paddle_comm import communication

    communication.use_custom_allreduce()
    names = "all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast"
    functions = [getattr(communicator, name) for name in names]
    functions.append(communication.tensor_model_parallel_all_reduce)
    return {function.__name__: partial(function, zeros(size)) for function in functions}


def beside_gloo(size, communicator):
    import paddle

    x = zeros(size)
    return {
        "paddle-comm": partial(communicator.all_reduce, x),
        "gloo": partial(paddle.distributed.all_reduce, x),
    }


def across_hosts(hosts, size, _):
    import os

    import paddle

    import paddle_comm

    os.environ["PADDLE_COMM_HOST"] = str(paddle.distributed.get_rank() % hosts)
    return beside_gloo(size, paddle_comm.Communicator())


def report(title, ranks, *make_calls):
    times = run_ranks(ranks, timed, partial(*make_calls))[0]
    print(f"\n{title}, {ranks} ranks")
    for name, time in times.items():
        print(f"  {name:44}{time:10.2f} us{time / next(iter(times.values())):9.2f}x")


def main():
    for size in 64 * KIB, MIB, 16 * MIB:
        report(f"all_reduce of {bench.format_size(size)}", 2, each_float_dtype, size)
    for rows in 1, 64:
        report(f"All-reduce, residual and RMSNorm of [{rows}, 4096]", 2, rms_norm, rows)
    for size in 4 * KIB, MIB:
        report(f"Each collective on {bench.format_size(size)}", 2, each_collective, size)
    report("all_reduce of 4 KiB", 4, beside_gloo, 4 * KIB)
    for size in 4 * KIB, MIB:
        report(f"all_reduce of {bench.format_size(size)} on two hosts", 4, across_hosts, 2, size)


if __name__ == "__main__":
    main()
