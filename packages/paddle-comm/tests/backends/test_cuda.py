"""The communicator's use of the CUDA kernels.

Without a GPU, CPU tensors take the place of GPU tensors. The kernels are then compiled for the
host, and shared memory takes the place of NCCL.
"""

import ctypes
import os
import warnings
from pathlib import Path

import paddle
import paddle.distributed as dist
import pytest

from paddle_comm import CommError, Communicator, communication
from paddle_comm._backends.cuda import kernels, selection, self_check
from paddle_comm._backends.cuda.kernels import choose_shots
from paddle_comm._backends.cuda.library import Endpoint, Geometry, Kind
from paddle_comm._cli import doctor

from ..launcher import launch
from ..ranks import patch
from ..tensors import assert_same, expected_sum, own_tensor
from .cuda_checks import CHECKS, WITH_KERNELS, run_check, spy_on
from .test_nccl import replace_nccl_with

# This only stops a hang. The real deadline is short enough for a busy machine to miss.
SELF_CHECK_SECONDS = 200
# The emulation has peer access only among the first eight devices.
DISTANT_DEVICE = 8


class FakeGpu:
    def __init__(self, index):
        self.index = index

    def holds(self, tensor):
        return True

    def stream(self):
        return 0


def emulate_gpus(library):
    replace_nccl_with(Communicator())
    patch.setattr(selection, "LIBRARY", library)
    patch.setattr(selection, "GEOMETRY", Geometry(lanes=2, threads=1, lane_bytes=1 << 18))
    patch.setattr(selection, "SELF_CHECK_SECONDS", SELF_CHECK_SECONDS)
    patch.setattr(selection, "_gpu_of", lambda group: FakeGpu(group.rank))
    patch.setattr(self_check, "_LARGE_SHAPE", [130, 1024])  # This still takes two rounds.


def as_on_a_gpu(communicator):
    communicator._fast_path, communicator._gloo.run = None, communicator._nccl.run
    return communicator


def use_the_kernels(library, check):
    emulate_gpus(library)
    patch.setattr(communication, "_custom", None)
    communication.use_custom_allreduce()
    run_check(check, as_on_a_gpu(communication._custom.communicator))
    return True


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
def test_the_kernels_run_the_calls_that_they_support(shared_ranks, host_library, check):
    assert all(shared_ranks(3, use_the_kernels, host_library, check))


def record_deadlines(library):
    emulate_gpus(library)
    deadlines, set_deadline = [], Endpoint.set_deadline

    def record(self, seconds, *, traps):
        deadlines.append((seconds, traps))
        set_deadline(self, seconds, traps=traps)

    patch.setattr(Endpoint, "set_deadline", record)
    Communicator()
    return deadlines


@pytest.mark.slow
def test_the_kernels_trap_only_after_the_self_check(shared_ranks, host_library):
    assert selection.SELF_CHECK_SECONDS == 10
    deadlines = [[SELF_CHECK_SECONDS, False], [600, True]]  # Only a trap stops a loop of replays.
    assert shared_ranks(2, record_deadlines, host_library) == [deadlines] * 2


def reduce_on_another_device(library):
    emulate_gpus(library)
    communicator = as_on_a_gpu(Communicator())
    patch.setattr(FakeGpu, "holds", lambda self, tensor: False)
    launches = spy_on(communicator)
    assert_same(communicator.all_reduce(own_tensor((9,))), expected_sum(range(2), (9,)))
    return len(launches)


@pytest.mark.slow
def test_a_tensor_of_another_device_goes_to_nccl(shared_ranks, host_library):
    assert shared_ranks(2, reduce_on_another_device, host_library) == [0, 0]


def corrupt_launches(corrupt):
    real = Endpoint.launch
    patch.setattr(Endpoint, "launch", lambda self, stream, work: real(self, stream, corrupt(work)))


def fail_to_launch(work):
    raise CommError("cannot launch a collective: no kernel image")


def wrong_epsilon(work):
    return work._replace(epsilon=1e3) if work.dtype == "bfloat16" else work


def wrong_input(work):
    """Make a transpose of two ranks send zeros, from the memory of its result."""
    if work.kind != Kind.TRANSPOSE:
        return work
    element_bytes = 4 if work.dtype == "float32" else 2
    ctypes.memset(work.other, 0, 2 * work.rows * work.columns * element_bytes)
    return work._replace(tensor=work.other)


# Each case has what goes wrong on rank 1, and the reason that every rank then reports.
DEFECTS = {
    "missing library": (
        lambda: patch.setattr(selection, "LIBRARY", Path("missing.so")),
        "on rank 1, cannot load the kernels",
    ),
    "no peer access": (
        lambda: patch.setattr(selection, "_gpu_of", lambda group: FakeGpu(DISTANT_DEVICE)),
        "on rank 0, the GPU has no peer access to that of rank 1",
    ),
    "wrong norm": (
        lambda: corrupt_launches(wrong_epsilon),
        "on rank 1, the 1-shot all_reduce_rms_norm on bfloat16[2, 7] differs from NCCL's",
    ),
    "wrong transpose": (
        lambda: corrupt_launches(wrong_input),
        "on rank 0, the 1-shot all_to_all on float32[2, 7] differs from NCCL's",
    ),
    "wrong view": (
        lambda: patch.setattr(kernels, "_contiguous", lambda tensor: tensor),
        "on rank 0, the 1-shot all_reduce on float32[5, 7] differs from NCCL's",
    ),
    "failed launch": (
        lambda: corrupt_launches(fail_to_launch),
        "on rank 0, rank 0 found that rank 1 did not join",
    ),
}


def fall_back(library, defect):
    emulate_gpus(library)
    if defect == "failed launch":  # Rank 1 never joins, so any deadline has the same outcome.
        patch.setattr(selection, "SELF_CHECK_SECONDS", 0.05)
    if dist.get_rank() == 1:
        inject, _ = DEFECTS[defect]
        inject()
    with warnings.catch_warnings(record=True, action="always") as caught:
        communicator = as_on_a_gpu(Communicator())
    assert_same(communicator.all_reduce(own_tensor((9,))), expected_sum(range(2), (9,)))
    messages = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    return communicator.gpu_path, messages


@pytest.mark.slow
@pytest.mark.parametrize("defect", DEFECTS)
def test_one_ranks_defect_sends_all_to_nccl_with_one_warning(shared_ranks, host_library, defect):
    _, reason = DEFECTS[defect]
    first, second = shared_ranks(2, fall_back, host_library, defect)
    assert first == second
    path, [warning] = first
    assert path.startswith(f"NCCL through Paddle ({reason}")
    assert warning.startswith(f"paddle-comm falls back to NCCL from its CUDA kernels: {reason}")


def diagnose_without_peer_access(library):
    emulate_gpus(library)
    patch.setattr(selection, "_gpu_of", lambda group: FakeGpu(DISTANT_DEVICE * group.rank))
    patch.setattr(doctor, "why_off", lambda: None)  # These ranks have Paddle's own groups.
    return doctor.diagnose()["findings"]


@pytest.mark.slow
def test_doctor_reports_a_fallback_to_nccl(shared_ranks, host_library):
    for [finding] in shared_ranks(2, diagnose_without_peer_access, host_library):
        assert "no peer access" in finding


def gpu_path_with(library, variable, values):
    """Set an environment variable to this rank's value, and create a communicator."""
    warnings.simplefilter("error", RuntimeWarning)
    if library is not None:
        emulate_gpus(library)
    if variable is not None:
        os.environ[variable] = values[dist.get_rank()]
    try:
        return Communicator().gpu_path
    except ValueError as error:
        return str(error)


# The selection ends before it loads the library, so any file can stand for a built one.
BUILT = Path(__file__)
NOT_MEANT_TO_RUN = {
    "the group does not use NCCL on a GPU": (None, None, None),
    "PADDLE_COMM_GPU asks for it": (BUILT, "PADDLE_COMM_GPU", ["", " NCCL"]),
    "the kernels need at most 8 ranks that share a host": (BUILT, "PADDLE_COMM_HOST", ["a", "b"]),
    "paddle-comm was built without its CUDA kernels": (Path("missing.so"), None, None),
}


@pytest.mark.parametrize("reason", NOT_MEANT_TO_RUN)
def test_where_the_kernels_are_not_meant_to_run_there_is_no_warning(shared_ranks, reason):
    paths = shared_ranks(2, gpu_path_with, *NOT_MEANT_TO_RUN[reason])
    assert paths == [f"NCCL through Paddle ({reason})"] * 2


def test_one_ranks_bad_setting_stops_every_rank(shared_ranks):
    errors = shared_ranks(2, gpu_path_with, BUILT, "PADDLE_COMM_GPU", ["", "ncl"])
    assert errors == ["on rank 1, PADDLE_COMM_GPU must be nccl or unset, not ncl"] * 2


def stall(library):
    plain = Communicator()
    emulate_gpus(library)
    communicator = as_on_a_gpu(Communicator())
    assert communicator.gpu_path == WITH_KERNELS
    launches, message = spy_on(communicator), "rank 0 found that rank 1 did not join"
    tensor = communicator.all_reduce(paddle.ones([3]))
    plain.barrier()
    if communicator.rank == 0:
        endpoint = communicator._gpu.kernels.endpoint
        endpoint.set_deadline(0.05, traps=True)
        # Like a graph's replay, this launch bypasses the communicator.
        with pytest.raises(CommError, match=message):
            endpoint.launch(0, launches[0])
        assert tensor.tolist() == [2, 2, 2]
        with pytest.raises(CommError, match=message):
            communicator.all_gather(paddle.ones([3]))
        with pytest.raises(OSError, match="CUDA error") as caught, communicator:
            raise OSError("CUDA error")
        assert message in caught.value.__notes__[0]
    plain.barrier()
    if communicator.rank == 1:
        with pytest.raises(CommError, match=message):
            communicator.all_reduce(paddle.ones([3]))
    return True


@pytest.mark.slow
def test_a_kernels_fault_reaches_every_later_call_on_every_rank(new_ranks, host_library):
    assert all(new_ranks(2, stall, host_library))


@pytest.mark.parametrize(("ranks", "shots"), [(2, [1, 1, 1]), (4, [1, 1, 2]), (8, [1, 2, 2])])
def test_two_shots_are_for_larger_messages_on_more_ranks(ranks, shots):
    assert [choose_shots(ranks, nbytes) for nbytes in (256 << 10, 512 << 10, 8 << 20)] == shots


@pytest.mark.slow
@pytest.mark.parametrize("size", [pytest.param(n, marks=pytest.mark.gpus(n)) for n in (2, 4, 8)])
def test_on_real_gpus_through_paddle(cuda_library, tmp_path, size):
    program = tmp_path / "program.py"
    program.write_text(
        f"import pathlib, sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})\n"
        "from paddle_comm._backends.cuda import selection\n"
        "if not selection.LIBRARY.exists():\n"
        f"    selection.LIBRARY = pathlib.Path({str(cuda_library)!r})\n"
        "from tests.backends.cuda_checks import main; main()\n"
    )
    status, outputs = launch(tmp_path, size, program)
    assert status == 0, outputs
    assert all("all right" in output for output in outputs)
