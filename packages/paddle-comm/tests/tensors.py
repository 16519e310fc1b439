"""Seeded inputs, and their sums by NumPy. bfloat16 travels as uint16, as in Paddle."""

from functools import lru_cache, reduce

import numpy as np

FLOATS = ["float32", "float64", "float16", "bfloat16"]
INTEGERS = ["int8", "uint8", "int16", "int32", "int64"]
# Values of mixed magnitudes make a sum depend on its order.
_MAGNITUDES = 10.0 ** np.arange(-2, 3)


def values(rank, shape, dtype="float32", seed=0):
    """Return a rank's input, as a new array."""
    return _values(rank, tuple(shape), dtype, seed).copy()


@lru_cache(maxsize=32)
def _values(rank, shape, dtype, seed):
    rng = np.random.default_rng([seed, rank])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return np.asarray(rng.integers(limits.min, limits.max, shape, dtype))
    spread = np.asarray(rng.normal(size=shape) * rng.choice(_MAGNITUDES, shape))
    return narrow(spread, dtype)


def widen(array, dtype):
    if dtype == "bfloat16":
        return np.asarray(array.astype(np.uint32) << 16, np.uint32).view(np.float32)
    return array.astype(np.float32) if dtype == "float16" else array


def narrow(array, dtype):
    if dtype != "bfloat16":
        return np.asarray(array).astype(dtype)
    bits = np.asarray(array, np.float32).view(np.uint32)
    kept, dropped = bits >> 16, bits & 0xFFFF
    return np.asarray(kept + ((dropped > 0x8000) | ((dropped == 0x8000) & (kept % 2 == 1))), "u2")


def reference_reduce(arrays, dtype="float32", op="sum", hosts=None):
    """Reduce in rank order within each host, then in the hosts' order, and round once."""
    combine = {"max": np.maximum, "min": np.minimum, "prod": np.multiply}.get(op, np.add)
    hosts = hosts or [range(len(arrays))]
    with np.errstate(all="ignore"):
        parts = [reduce(combine, [widen(arrays[rank], dtype) for rank in host]) for host in hosts]
        result = reduce(combine, parts)
        return narrow(result / len(arrays) if op == "avg" else result, dtype)


def expected_sum(ranks, shape, dtype="float32", seed=0):
    return reference_reduce([values(rank, shape, dtype, seed) for rank in ranks], dtype)


def own_tensor(shape, dtype="float32", seed=0):
    """Return this rank's input, as a tensor."""
    import paddle  # The tests of the CUDA kernels use this module without Paddle.

    tensor = paddle.to_tensor(values(paddle.distributed.get_rank(), shape, dtype, seed))
    assert tensor.dtype == getattr(paddle, dtype)
    return tensor


def ones(*shape, dtype="float32"):
    import paddle

    return paddle.ones(shape, dtype)


def assert_same(tensor, expected, note=""):
    np.testing.assert_array_equal(tensor.numpy(), expected, err_msg=str(note), strict=True)
