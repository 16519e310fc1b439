"""The simulated runtime keeps CUDA's rules for time, contexts and forks, with no framework."""

import faulthandler
import os
import signal

import pytest

from toolkit_testing.simulated_gpu.runtime import FORK_MESSAGE, Event, Runtime, Stream

pytestmark = pytest.mark.simulated

USES = {
    "kernel": lambda stream: stream.occupy(1),
    "record": lambda stream: stream.record_event(),
    "query": lambda stream: stream.query(),
    "synchronize": lambda stream: stream.synchronize(),
    "wait for an event": lambda stream: stream.wait_event(Event(stream._runtime)),
    "wait for a stream": lambda stream: stream.wait_stream(stream),
}


def status_of_child(work):
    if not (child := os.fork()):
        faulthandler.disable()  # pytest's would print an expected abort
        try:
            work()
        except RuntimeError as error:
            os._exit(3 if str(error) == FORK_MESSAGE else 1)
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("use", USES)
def test_any_use_of_a_stream_creates_a_context_on_its_device(use):
    runtime = Runtime(2)
    stream = runtime.current_stream(1)
    assert not runtime.contexts
    USES[use](stream)
    assert runtime.contexts == {1}


@pytest.mark.parametrize("use", USES)
def test_a_forked_child_cannot_use_a_stream(use):
    stream = Runtime(1).current_stream()
    stream.occupy(1)
    assert status_of_child(lambda: USES[use](stream)) == 3


@pytest.mark.parametrize(("is_recorded", "status"), [(False, 0), (True, -signal.SIGABRT)])
def test_only_a_recorded_event_aborts_the_child_that_destroys_it(is_recorded, status):
    runtime = Runtime(1)
    runtime.use(0)
    events = [Event(runtime)]
    if is_recorded:
        events[0].record()
    assert status_of_child(events.clear) == status


@pytest.mark.parametrize(("queued", "idle"), [(0, 3), (1, 2), (5, 0)])
def test_two_events_around_the_hosts_pause_measure_the_idle_time(queued, idle):
    runtime = Runtime(1)
    start, end = Event(runtime, enable_timing=True), Event(runtime, enable_timing=True)
    runtime.current_stream().occupy(queued)
    start.record()
    runtime.sleep(3)
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) == 1e3 * idle


def test_only_a_default_stream_has_a_null_handle():
    runtime = Runtime(2)
    assert runtime.default_stream(0).cuda_stream == runtime.default_stream(1).cuda_stream == 0
    assert len({0, Stream(runtime, 0).cuda_stream, Stream(runtime, 0).cuda_stream}) == 3


def test_a_stream_waits_only_for_what_the_other_had_queued():
    runtime = Runtime(1)
    first, second, start = Stream(runtime, 0), Stream(runtime, 0), runtime.now
    first.occupy(2)
    second.wait_stream(first)
    first.occupy(10)
    second.synchronize()
    assert runtime.now - start == 2
