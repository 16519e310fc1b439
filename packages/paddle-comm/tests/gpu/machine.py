"""A GPU, or the emulation of one, driven through tests/native/driver.cu."""

from ctypes import byref, c_char_p, c_size_t, c_void_p
from functools import cached_property

import numpy as np

from paddle_comm._backends.cuda.library import Endpoint, Geometry, load

ARENA_BYTES, GUARD = 1 << 30, np.full(32, 0x5A, "u1")


class CudaError(Exception):
    pass


class Machine:
    def __init__(self, path, is_real):
        self.path, self.library, self.is_real, self._used = path, load(path), is_real, 0

    def geometry(self, ranks):
        """The blocks of all the ranks must fit on one GPU together."""
        if not self.is_real:
            return Geometry(lanes=3, threads=2, lane_bytes=2048)
        return Geometry() if ranks == 2 else Geometry(lanes=4)

    def endpoint(self, rank, global_ranks, device=0, seconds=200, traps=True):
        endpoint = Endpoint(
            self.library, device, rank, global_ranks, self.geometry(len(global_ranks))
        )
        endpoint.set_deadline(seconds, traps=traps)
        return endpoint

    def team(self, global_ranks, **options):
        """Create ranks in this process, and return their endpoints and their streams."""
        endpoints = [
            self.endpoint(rank, global_ranks, **options) for rank in range(len(global_ranks))
        ]
        for endpoint in endpoints:
            for peer in endpoints:
                endpoint.connect_local(peer)
        return endpoints, [self.new_stream() for _ in global_ranks]

    def new_stream(self):
        stream = c_void_p()
        self._call("new_stream", byref(stream))
        return stream.value

    def wait(self, *streams):
        for stream in streams:
            self._call("wait", c_void_p(stream))

    def capture(self, endpoint, stream, works):
        graph = c_void_p()
        self._call("begin_capture", c_void_p(stream))
        for work in works:
            endpoint.launch(stream, work)
        self._call("end_capture", c_void_p(stream), byref(graph))
        return graph

    def replay(self, graph, stream):
        self._call("replay", graph, c_void_p(stream))

    def put(self, array, shifted=False):
        """Copy an array between guard bytes, and return its address. `shifted` misaligns it."""
        address = self._arena + self._used + GUARD.size
        if shifted:
            address += array.itemsize
        self._used += (array.nbytes + 2 * GUARD.size) // 256 * 256 + 512
        assert self._used <= ARENA_BYTES
        self.write(address, array)
        return address

    def write(self, address, array):
        data = np.concatenate([GUARD, np.ravel(array).view("u1"), GUARD])
        self._copy(address - GUARD.size, data.ctypes.data, data.size)

    def get(self, address, like):
        data = np.empty(like.nbytes + 2 * GUARD.size, "u1")
        self._copy(data.ctypes.data, address - GUARD.size, data.size)
        before, inside, after = np.split(data, [GUARD.size, data.size - GUARD.size])
        assert before.tobytes() == after.tobytes() == GUARD.tobytes(), "a write out of bounds"
        return inside.view(like.dtype).reshape(like.shape)

    @cached_property
    def _arena(self):
        start = c_void_p()
        self._call("allocate", byref(start), c_size_t(ARENA_BYTES))
        return start.value

    def _copy(self, to, source, size):
        self._call("copy", c_void_p(to), c_void_p(source), c_size_t(size))

    def _call(self, name, *arguments):
        function = getattr(self.library, f"test_{name}")
        function.restype = c_char_p
        if cause := function(*arguments):
            raise CudaError(cause.decode())
