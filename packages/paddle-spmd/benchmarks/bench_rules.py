"""One query beside Paddle's C++ rule, and propagation beside the tracing that it follows."""

import os
import time
from functools import partial
from statistics import median
from timeit import repeat

from paddle_spmd import Mesh, compat, propagate, trace
from paddle_spmd._cli.demo import MEGATRON


def matmul_query(module, mesh, get_rule):
    specs = []
    for shape, mapping in ([8, 512, 1024], [0, -1, 1]), ([1024, 1024], [1, -1]):
        attr = module.TensorDistAttr()
        attr.dims_mapping, attr.process_mesh = mapping, mesh([[0, 1, 2, 3], [4, 5, 6, 7]])
        specs.append(module.DistTensorSpec(shape, attr))
    return partial(get_rule("matmul").infer_forward, *specs, False, False)


def seconds(call, number):
    return median(repeat(call, number=number, repeat=9)) / number


def main():
    os.environ.setdefault("GLOG_minloglevel", "2")
    import paddle
    from paddle.distributed.auto_parallel.static import dist_attribute

    peer = dist_attribute, paddle.distributed.ProcessMesh, paddle.base.core.get_phi_spmd_rule
    ours = seconds(matmul_query(compat, compat.ProcessMesh, compat.get_phi_spmd_rule), 1000) * 1e6
    theirs = seconds(matmul_query(*peer), 1000) * 1e6
    print(f"matmul query: {ours:.1f} us, Paddle's {theirs:.1f} us, {ours / theirs:.1f}x the time")

    for layers in 4, 32:
        with paddle.LazyGuard():
            block = paddle.nn.TransformerEncoderLayer(4096, 32, 16384)
            model = paddle.nn.TransformerEncoder(block, layers)
        start = time.perf_counter()
        graph = trace(model, [paddle.static.InputSpec([8, 2048, 4096], name="src")])
        tracing = time.perf_counter() - start
        taken = seconds(partial(propagate, graph, Mesh(dp=2, mp=4), MEGATRON), 1)
        print(
            f"{layers} layers, {len(graph.ops)} ops: trace {tracing:.2f} s, "
            f"propagate {taken * 1e3:.1f} ms, {taken / tracing:.3f}x the trace"
        )


if __name__ == "__main__":
    main()
