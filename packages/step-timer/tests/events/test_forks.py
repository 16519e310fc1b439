"""A forked child neither uses nor destroys its parent's device objects, and the parent does."""

import gc
import subprocess
import sys
import weakref

import pytest

from step_timer import Recorder

from ..support.simulation import Count, LaggingDevice, Time

PROGRAM = """
import ctypes, gc, os, sys
import step_timer

def touch(*_, getpid=os.getpid, parent=os.getpid(), end=os._exit):
    if getpid() != parent:
        end(9)

class DeviceObject:
    is_cpu = False
    __del__ = touch
    def __float__(self):
        return touch() or 1.0

class Clock:
    record = touch
    def event(self, count=None):
        return touch() or DeviceObject()
    stage = event
    def is_usable(self, *_):
        return touch() or True
    is_ready = seconds = is_usable

fork = {"os": os.fork, "libc": ctypes.PyDLL(None).fork}[sys.argv[1]]
recorder = step_timer.Recorder(clock=Clock())
for _ in range(5):
    recorder.step(tokens=DeviceObject())
exec(sys.argv[2])
if child := fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
exec(sys.argv[3])
"""
CASES = {
    "exits": ("", ""),
    "collects": ("", "del recorder; gc.collect()"),
    "closes": ("", "recorder.close()"),
    "goes on": ("", "[recorder.step(1) for _ in range(9000)]; assert recorder.steps == 9005"),
    "of a closed recorder": ("recorder.close()", "del recorder"),
    "of a failed recorder": ("recorder.step('x')", "del recorder"),
}


@pytest.mark.parametrize("fork", ["os", "libc"])
@pytest.mark.parametrize("case", CASES)
def test_a_child_touches_nothing(fork, case):
    command = [sys.executable, "-c", PROGRAM, fork, *CASES[case]]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("step-timer:") == ("failed" in case)


@pytest.mark.parametrize("ending", ["close", "forget"])
def test_the_parent_frees_them(ending):
    class Event(dict):
        __hash__ = object.__hash__

    class Device(LaggingDevice):
        def event(self):
            alive.add(event := Event(at=None))
            return event

        def stage(self, count):
            alive.add(copy := super().stage(count))
            return copy

    alive, device = weakref.WeakSet(), Device(Time())
    recorder = Recorder(clock=device)
    for _ in range(200):
        recorder.step(tokens=Count(device, 1))
        recorder.metrics(1)
    assert 0 < len(alive) < 30
    recorder.step(tokens=Count(device, 1))
    if ending == "close":
        recorder.close()
    else:
        del recorder
    gc.collect()
    assert not alive
