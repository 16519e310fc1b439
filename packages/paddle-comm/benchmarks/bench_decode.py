"""Times the Llama example's decoding step on two single-threaded ranks, beside one."""

import os
import runpy
from pathlib import Path
from statistics import median

from paddle_comm._trial.ranks import run_ranks

EXAMPLE = Path(__file__).parents[1] / "examples" / "llama.py"
HIDDEN, LAYERS, VOCABULARY, BATCH, STEPS, ROUNDS = 2048, 4, 8160, 16, 3, 15


def measure(static):
    import paddle

    import paddle_comm.nn

    communicator = paddle_comm.Communicator()
    # One core a rank, since a graph's executor would otherwise use several.
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[communicator.rank]])
    llama = runpy.run_path(str(EXAMPLE))
    build, decode = llama["build"], llama["decode"]
    serial = build(HIDDEN, LAYERS, VOCABULARY)
    sharded = paddle_comm.nn.shard(build(HIDDEN, LAYERS, VOCABULARY), llama["PLAN"], communicator)

    one, two, copies = [], [], []
    for _ in range(ROUNDS):
        if communicator.rank == 0:  # The other rank sleeps.
            expected, seconds = decode(serial, BATCH, STEPS, static)
            one.append(seconds)
        communicator.barrier()
        tokens, seconds = decode(sharded, BATCH, STEPS, static)
        two.append(seconds)
        # The machine's own limit: the slower core's pace while both are busy.
        seconds = paddle.to_tensor(decode(serial, BATCH, STEPS, static)[1])
        copies.append(communicator.all_reduce(seconds, "max").item())
    if communicator.rank != 0:
        return None
    return [one, two, copies], tokens == expected


def main():
    os.environ.update(OMP_NUM_THREADS="1", GLOG_minloglevel="2", PYTHONWARNINGS="ignore")
    print(f"Hidden size {HIDDEN}, {LAYERS} layers, batch {BATCH}")
    for static in False, True:
        times, same = run_ranks(2, measure, static)[0]
        print(f"{'to_static' if static else 'eager'}, {'the same' if same else 'OTHER'} tokens")
        for name, pick in {"median": median, "fastest": min}.items():
            one, two, copies = map(pick, times)
            print(
                f"{name:>9}: {one * 1e3:6.1f} ms on one rank, {two * 1e3:6.1f} on two: "
                f"{one / two:.2f}x. Two separate copies get {2 * one / copies:.2f}x."
            )


if __name__ == "__main__":
    main()
