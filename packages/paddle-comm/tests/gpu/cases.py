"""One rank's part in a collective: its operands on the machine, and its result by NumPy."""

from itertools import product

import numpy as np

from paddle_comm._backends.cuda.library import DTYPES, Kind, Work

from ..tensors import narrow, reference_reduce, values, widen

EPSILON = 1e-3
# One place of the result, or the error of a long float32 sum, and a float16's smallest step.
NORM_TOLERANCES = {"float32": (1e-5, 0), "float16": (2**-10, 2**-24), "bfloat16": (2**-7, 0)}


class Case:
    def __init__(self, machine, rank, size, kind, dtype, shape, shots, make=values):
        self.machine, self.rank, self.size, self.make = machine, rank, size, make
        self.kind, self.dtype, self.shape, self.seed = kind, dtype, shape, 0
        # The ranks' operands are aligned in different ways.
        self.addresses = [
            machine.put(array, shifted=(rank + i) % 3 == 2)
            for i, array in enumerate(self._operands(rank))
        ]
        self.work = Work(kind, dtype, *shape, *self.addresses, epsilon=EPSILON, shots=shots)

    def refill(self, seed):
        self.seed = seed
        for address, array in zip(self.addresses, self._operands(self.rank), strict=True):
            self.machine.write(address, array)

    def check(self):
        """Return the bytes that should be equal on all ranks."""
        given = self._operands(self.rank)
        got = [self.machine.get(*pair) for pair in zip(self.addresses, given, strict=True)]
        inputs = [self._input(rank) for rank in range(self.size)]
        if self.kind == Kind.TRANSPOSE:
            blocks = [np.split(array, self.size)[self.rank] for array in inputs]
            self._assert_same(got[0], given[0])
            self._assert_same(got[1], np.hstack(blocks).reshape(got[1].shape))
            return b""
        summed = reference_reduce(inputs, self.dtype)
        if self.kind == Kind.ALL_REDUCE:
            self._assert_same(got[0], summed)
            return got[0].tobytes()
        residual = reference_reduce([summed, given[1]], self.dtype)
        self._assert_same(got[1], residual)
        x, weight = (widen(array, self.dtype).astype("float64") for array in (residual, given[2]))
        norm = x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + EPSILON) * weight
        np.testing.assert_allclose(
            widen(got[0], self.dtype), norm, *NORM_TOLERANCES[self.dtype], err_msg=str(self.work)
        )
        return got[0].tobytes()

    def _input(self, rank):
        rows, columns = self.shape
        shape = (rows * self.size if self.kind == Kind.TRANSPOSE else rows, columns)
        return self.make(rank, shape, self.dtype, self.seed)

    def _operands(self, rank):
        tensor = self._input(rank)
        if self.kind == Kind.ALL_REDUCE_RMS_NORM:
            shapes = self.shape, self.shape[1:]
            return [tensor, *(values(99, shape, self.dtype, self.seed) for shape in shapes)]
        return [tensor, np.zeros_like(tensor)] if self.kind == Kind.TRANSPOSE else [tensor]

    def _assert_same(self, got, expected):
        got, expected = widen(got, self.dtype), widen(expected, self.dtype)
        np.testing.assert_array_equal(got, expected, err_msg=str(self.work))
        is_number = ~np.isnan(expected)
        assert np.array_equal(np.signbit(got[is_number]), np.signbit(expected[is_number]))


def extremes(rank, shape, dtype, seed):
    """Infinities, NaNs, signed zeros, subnormals, and values whose sum overflows."""
    pool = [np.inf, -np.inf, np.nan, 0.0, -0.0, -0.0, 6e-8, 1e-40, 65504, 3e38, -3e38, 1, 2**-8]
    with np.errstate(over="ignore"):
        return narrow(np.random.default_rng([seed, rank]).choice(pool, shape), dtype)


def every_kernel(shapes):
    """Yield the last arguments of `Case`."""
    for kind, shape, dtype in product(Kind, shapes, DTYPES):
        yield kind, dtype, shape, 1
        if kind != Kind.TRANSPOSE:
            yield kind, dtype, shape, 2
