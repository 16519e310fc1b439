"""CUDA's streams and events on a virtual clock, with its rules for devices, syncs and forks.

It imports no framework, so it can also stand behind Paddle's names. Kernels take no time, unless
a test queues some with `Stream.occupy`. The host's time passes by `Runtime.sleep`, and by waiting.
"""

import os
import threading
import warnings
from collections import deque
from contextlib import contextmanager

FORK_MESSAGE = "Cannot re-initialize CUDA in forked subprocess. Use the 'spawn' start method"
SYNC_MESSAGE = "called a synchronizing CUDA operation"


class Runtime:
    """The state of CUDA in one process.

    Attributes:
        now: The host's time, in seconds.
        contexts: The devices that the process has used. Each costs memory on a real GPU.
        sync_debug_mode: As torch's: 1 warns when the host waits for a device, and 2 raises.
    """

    def __init__(self, device_count):
        self.device_count = device_count
        self.now = 1000.0
        self.contexts = set()
        self.sync_debug_mode = 0
        self._owner = None  # the process that initialized CUDA
        self._thread = threading.local()
        self._streams = []
        self._default_streams = [Stream(self, device) for device in range(device_count)]

    def clock(self):
        """Stands in for `time.perf_counter`."""
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def initialize(self):
        if self.is_in_bad_fork():
            raise RuntimeError(FORK_MESSAGE)
        self._owner = os.getpid()

    def is_initialized(self):
        return self._owner == os.getpid()

    def is_in_bad_fork(self):
        return self._owner not in (None, os.getpid())

    def use(self, device):
        self.initialize()
        if not 0 <= device < self.device_count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        self.contexts.add(device)

    def current_device(self):
        return getattr(self._thread, "device", 0)

    def set_device(self, device):
        self._thread.device = device

    def default_stream(self, device=None):
        return self._default_streams[self.current_device() if device is None else device]

    def current_stream(self, device=None):
        default = self.default_stream(device)
        return vars(self._thread).get(f"stream{default.device_index}", default)

    def set_stream(self, stream):
        vars(self._thread)[f"stream{stream.device_index}"] = stream

    @contextmanager
    def using_stream(self, stream):
        if stream is None:
            yield
            return
        device, earlier = self.current_device(), self.current_stream(stream.device_index)
        self.set_device(stream.device_index)
        self.set_stream(stream)
        try:
            yield
        finally:
            self.set_stream(earlier)
            self.set_device(device)

    def synchronize(self, device=None):
        device = self.current_device() if device is None else device
        self.use(device)
        self.wait_until(max(s.busy_until for s in self._streams if s.device_index == device))

    def wait_until(self, time):
        """Block the host, which is what every sync comes to."""
        if self.sync_debug_mode == 2:
            raise RuntimeError(SYNC_MESSAGE)
        if self.sync_debug_mode == 1:
            warnings.warn(SYNC_MESSAGE, stacklevel=2)
        self.now = max(self.now, time)
        self.poll()

    def poll(self):
        """Apply the deferred effects that are due. The host sees them only once it has asked."""
        for stream in self._streams:
            while stream.deferred and stream.deferred[0][0] <= self.now:
                stream.deferred.popleft()[1]()


class Stream:
    def __init__(self, runtime, device):
        self._runtime = runtime
        self.device_index = device
        self.stream_id = len(runtime._streams)
        # The handle is a pointer, which is null for each device's default stream.
        self.cuda_stream = 0 if self.stream_id < runtime.device_count else self.stream_id << 8
        self.busy_until = 0.0
        self.deferred = deque()
        runtime._streams.append(self)

    def occupy(self, seconds):
        """Queue a kernel that takes so long."""
        self._runtime.use(self.device_index)
        self.busy_until = max(self.busy_until, self._runtime.now) + seconds

    def defer(self, effect):
        """Queue a write to host memory."""
        self.occupy(0)
        self.deferred.append((self.busy_until, effect))

    def query(self):
        self._runtime.use(self.device_index)
        self._runtime.poll()
        return self.busy_until <= self._runtime.now

    def synchronize(self):
        self._runtime.use(self.device_index)
        self._runtime.wait_until(self.busy_until)

    def record_event(self, event=None):
        event = event or Event(self._runtime)
        event.record(self)
        return event

    def wait_event(self, event):
        self._runtime.use(self.device_index)
        self.busy_until = max(self.busy_until, event.time)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def is_capturing(self):
        return False


class Event:
    """It belongs to the device of its first `record`, and to that process."""

    def __init__(self, runtime, enable_timing=False, blocking=False, interprocess=False):
        self._runtime, self._is_timed = runtime, enable_timing
        self.device_index = None
        self.time = 0.0

    def record(self, stream=None):
        stream = stream or self._runtime.current_stream()
        if self.device_index not in (None, stream.device_index):
            raise RuntimeError(
                f"Event device {self.device_index} does not match recording stream's device "
                f"{stream.device_index}."
            )
        stream.occupy(0)
        self.device_index, self.time = stream.device_index, stream.busy_until

    def query(self):
        self._runtime.initialize()
        self._runtime.poll()
        return self.time <= self._runtime.now

    def wait(self, stream=None):
        (stream or self._runtime.current_stream()).wait_event(self)

    def synchronize(self):
        self._runtime.initialize()
        self._runtime.wait_until(self.time)

    def elapsed_time(self, end):
        """Return milliseconds."""
        if not (self._is_timed and end._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if None in (self.device_index, end.device_index):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if self.device_index != end.device_index:
            raise RuntimeError("CUDA error: invalid resource handle")
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1e3 * (end.time - self.time)

    def __del__(self, getpid=os.getpid, abort=os.abort):  # `os` may be gone at exit
        # torch's destructor sets the device, which throws after a fork and so ends the process.
        if self.device_index is not None and self._runtime._owner != getpid():
            abort()
