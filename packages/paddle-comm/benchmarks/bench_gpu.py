"""Times the CUDA kernels beside NCCL, on up to eight GPUs of this host, in bfloat16."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import paddle
import paddle.distributed as dist

from paddle_comm import Communicator, _calls
from paddle_comm._trial.clock import median_microseconds

HIDDEN, ROWS, REPEATS = 4096, [8, 32, 64, 256, 1024], 20


def implementations(ours, nccl, rows):
    """Return the tensors' shape, and each collective's implementations."""
    shape = [rows // ours.size * ours.size, HIDDEN]
    x, residual = paddle.zeros(shape, "bfloat16"), paddle.zeros(shape, "bfloat16")
    norm = x, residual, paddle.ones([HIDDEN], "bfloat16")
    forced = partial(ours._gpu.kernels.run, _calls.all_reduce(ours.size, x, "sum"))
    return x.shape, {
        "all_reduce": {
            "ours": partial(ours.all_reduce, x),
            "NCCL": partial(dist.stream.all_reduce, x, use_calc_stream=True),
            "one shot": partial(forced, 1),
            "two shots": partial(forced, 2),
        },
        "all_reduce_rms_norm": {
            "ours": partial(ours.all_reduce_rms_norm, *norm),
            "NCCL and Paddle's ops": partial(nccl.all_reduce_rms_norm, *norm),
        },
        "transpose": {
            "ours": partial(ours._all_to_all_transposed, x),
            "NCCL and Paddle's ops": partial(nccl._all_to_all_transposed, x),
        },
    }


def time_each(call, slowest):
    """Return the microseconds of one call, from Python and in a CUDA graph."""
    from paddle.device.cuda.graphs import CUDAGraph

    def repeat():
        for _ in range(REPEATS):
            call()

    def until_done(start):
        return (
            median_microseconds(lambda: (start(), paddle.device.synchronize()), slowest) / REPEATS
        )

    eager, graph = until_done(repeat), CUDAGraph()
    graph.capture_begin()
    repeat()
    graph.capture_end()
    replayed = until_done(graph.replay)
    graph.reset()
    return eager, replayed


def measure():
    ours, nccl = Communicator(), Communicator(shared_memory=False)
    log = print if ours.rank == 0 else lambda *_: None
    if ours._gpu.kernels is None:
        log(f"Nothing to compare: GPU tensors go to {ours.gpu_path}.")
        return

    def slowest(seconds):
        return ours.all_reduce(paddle.to_tensor([seconds], "float64", "cpu"), "max").item()

    log(f"{ours.size} x {paddle.device.get_device_name()}. Microseconds, eager / in a graph")
    for rows in ROWS:
        shape, collectives = implementations(ours, nccl, rows)
        for name, ways in collectives.items():
            times = {way: time_each(call, slowest) for way, call in ways.items()}
            cells = (f"{way} {eager:.1f} / {graph:.1f}" for way, (eager, graph) in times.items())
            log(f"{name:>20} {list(shape)!s:>13}: {', '.join(cells)}")


def main():
    if "PADDLE_TRAINER_ID" in os.environ:
        dist.init_parallel_env()
        return measure()
    gpus = paddle.device.cuda.device_count() if paddle.device.is_compiled_with_cuda() else 0
    if gpus < 2:
        return print(f"Nothing measured: this needs two GPUs, and Paddle sees {gpus}.")
    with tempfile.TemporaryDirectory() as logs:
        launcher = [sys.executable, "-m", "paddle.distributed.launch", f"--log_dir={logs}"]
        ranks = f"--nproc_per_node={min(gpus, 8)}"
        return subprocess.run([*launcher, ranks, __file__], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
