"""The all-reduce from Python, with every check on, beside Paddle's gloo and a memcpy."""

from functools import partial

from paddle_comm._cli.demo import SIZES, beside_gloo
from paddle_comm._trial.ranks import run_ranks


def variants():
    import paddle

    from paddle_comm import Communicator, communication
    from paddle_comm._trial.timing import microseconds

    communicator = Communicator()
    communication.use_custom_allreduce()
    functions = [communicator.all_reduce, communication.tensor_model_parallel_all_reduce]
    cases = [(functions[0], dtype, 1 << 20) for dtype in ("float32", "float16", "bfloat16")]
    cases += [(function, "float32", 4 << 10) for function in functions]
    times = {}
    for function, dtype, size in cases:
        tensor = paddle.zeros([size // paddle.zeros([], dtype).element_size()], dtype)
        label = f"{function.__name__}, {size >> 10} KiB of {dtype}"
        times[label] = microseconds(partial(function, tensor), communicator)
    return times


def main():
    print(f"{'ranks':>5}{'KiB':>8}{'ours us':>10}{'gloo us':>10}{'speed-up':>10}{'memcpy us':>11}")
    for ranks, sizes in (2, SIZES), (4, SIZES[:1]):
        result = run_ranks(ranks, beside_gloo, sizes)[0]
        for row in result["sizes"]:
            ours, gloo = row["paddle_comm_us"], row["gloo_us"]
            print(
                f"{ranks:5}{row['bytes'] >> 10:8}{ours:10.2f}{gloo:10.0f}{gloo / ours:9.1f}x"
                f"{row['memcpy_us']:11.2f}"
            )
    print(f"\nTwo ranks, through {result['path']}:")
    for label, time in run_ranks(2, variants)[0].items():
        print(f"{label:54}{time:8.2f} us")


if __name__ == "__main__":
    main()
