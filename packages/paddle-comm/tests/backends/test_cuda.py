"""The communicator's use of the CUDA kernels.

Without a GPU, CPU tensors play GPU ones. The kernels are then compiled for the host, and shared
memory plays NCCL.
"""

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
from paddle_comm._trial.ranks import run_ranks

from ..launcher import launch
from ..tensors import assert_same, expected_sum, mine
from .cuda_checks import WITH_KERNELS, check_everything, spy_on
from .test_nccl import stand_in_for_nccl


class PretendGpu:
    def __init__(self, index):
        self.index = index

    def holds(self, tensor):
        return True

    def stream(self):
        return 0


def pretend(library):
    stand_in_for_nccl(Communicator())
    selection.LIBRARY, selection.GEOMETRY = library, Geometry(2, 1, 1 << 18)
    self_check._LARGE_SHAPE = [130, 1024]  # which still takes two rounds
    selection._gpu_of = lambda group: PretendGpu(group.rank)


def as_on_a_gpu(communicator):
    communicator._fast_path, communicator._gloo = None, communicator._nccl
    return communicator


def use_the_kernels(library):
    pretend(library)
    deadlines, set_deadline = [], Endpoint.set_deadline

    def record(self, seconds, *, traps):
        deadlines.append((seconds, traps))
        set_deadline(self, seconds, traps=traps)

    Endpoint.set_deadline = record
    communication.use_custom_allreduce()
    assert deadlines == [(10, False), (600, True)]  # only a trap stops a loop of replays
    communicator = as_on_a_gpu(communication._custom.communicator)
    check_everything(communicator)

    PretendGpu.holds, launches = lambda self, tensor: False, spy_on(communicator)
    assert_same(communicator.all_reduce(mine((9,))), expected_sum(range(3), (9,)))
    assert launches == []  # a tensor of another device
    return True


def test_the_kernels_take_what_suits_them_and_are_right(host_library):
    assert all(run_ranks(3, use_the_kernels, host_library))


def spoil_launches(patch, spoil):
    launch = Endpoint.launch
    patch.setattr(Endpoint, "launch", lambda self, stream, work: launch(self, stream, spoil(work)))


def refuse(work):
    raise CommError("cannot launch a collective: no kernel image")


def wrong_epsilon(work):
    return work._replace(epsilon=1e3) if work.dtype == "bfloat16" else work


def wrong_place(work):
    return work._replace(tensor=work.other) if work.kind == Kind.TRANSPOSE else work


# What rank 1 does wrong, and the reason that all ranks then give.
OBSTACLES = [
    (
        lambda patch: patch.setattr(selection, "LIBRARY", Path("missing.so")),
        "on rank 1, cannot load the kernels",
    ),
    (
        lambda patch: patch.setattr(selection, "_gpu_of", lambda group: PretendGpu(8)),
        "on rank 0, the GPU has no peer access to that of rank 1",
    ),
    (
        lambda patch: spoil_launches(patch, wrong_epsilon),
        "on rank 1, the 1-shot all_reduce_rms_norm on bfloat16[2, 7] differs from NCCL's",
    ),
    (
        lambda patch: spoil_launches(patch, wrong_place),
        "on rank 0, the 1-shot all_to_all on float32[2, 7] differs from NCCL's",
    ),
    (
        lambda patch: patch.setattr(kernels, "_contiguous", lambda tensor: tensor),
        "on rank 0, the 1-shot all_reduce on float32[5, 7] differs from NCCL's",
    ),
    (
        lambda patch: spoil_launches(patch, refuse),
        "on rank 0, rank 0 found that rank 1 did not join",
    ),
]


def meet_each_obstacle(library):
    pretend(library)
    outcomes = []
    for spoil, reason in OBSTACLES:
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if "did not join" in reason:
                patch.setattr(selection, "CHECK_SECONDS", 0.05)
            if dist.get_rank() == 1:
                spoil(patch)
            communicator = as_on_a_gpu(Communicator())
        assert_same(communicator.all_reduce(mine((9,))), expected_sum(range(2), (9,)))
        ours = [str(it.message) for it in caught if it.category is RuntimeWarning]
        outcomes.append([communicator.gpu_path, ours])
    selection._gpu_of = lambda group: PretendGpu(8 * group.rank)
    return outcomes, doctor.diagnose()["findings"]


def test_one_ranks_obstacle_sends_all_to_nccl_with_one_warning(host_library):
    first, second = run_ranks(2, meet_each_obstacle, host_library)
    assert first == second
    outcomes, [finding] = first
    for (_, reason), (path, [warning]) in zip(OBSTACLES, outcomes, strict=True):
        assert path.startswith(f"NCCL through Paddle ({reason}")
        assert warning.startswith(f"paddle-comm falls back to NCCL from its CUDA kernels: {reason}")
    assert "no peer access" in finding


def go_without(library):
    warnings.simplefilter("error", RuntimeWarning)
    paths = [Communicator().gpu_path]
    pretend(library)
    rank = dist.get_rank()
    for name, value in ("PADDLE_COMM_GPU", " NCCL" * rank), ("PADDLE_COMM_HOST", str(rank)):
        os.environ[name] = value
        paths.append(Communicator().gpu_path)
        del os.environ[name]
    selection.LIBRARY = Path("missing.so")
    paths.append(Communicator().gpu_path)
    os.environ["PADDLE_COMM_GPU"] = "ncl" * rank
    with pytest.raises(ValueError, match="on rank 1, PADDLE_COMM_GPU must be nccl or unset"):
        Communicator()
    return paths


def test_where_the_kernels_are_not_meant_to_run_there_is_no_warning(host_library):
    reasons = [
        "the group does not use NCCL on a GPU",
        "PADDLE_COMM_GPU asks for it",
        "the kernels need at most 8 ranks that share a host",
        "paddle-comm was built without its CUDA kernels",
    ]
    paths = [f"NCCL through Paddle ({reason})" for reason in reasons]
    assert run_ranks(2, go_without, host_library) == [paths] * 2


def stall(library):
    plain = Communicator()
    pretend(library)
    communicator = as_on_a_gpu(Communicator())
    assert communicator.gpu_path == WITH_KERNELS
    launches, words = spy_on(communicator), "rank 0 found that rank 1 did not join"
    tensor = communicator.all_reduce(paddle.ones([3]))
    plain.barrier()
    if communicator.rank == 0:
        endpoint = communicator._gpu.kernels.endpoint
        endpoint.set_deadline(0.05, traps=True)
        with pytest.raises(CommError, match=words):  # as a replay does, behind its back
            endpoint.launch(0, launches[0])
        assert tensor.tolist() == [2, 2, 2]
        with pytest.raises(CommError, match=words):
            communicator.all_gather(paddle.ones([3]))
        with pytest.raises(OSError, match="CUDA error") as caught, communicator:
            raise OSError("CUDA error")
        assert words in caught.value.__notes__[0]
    plain.barrier()
    if communicator.rank == 1:
        with pytest.raises(CommError, match=words):
            communicator.all_reduce(paddle.ones([3]))
    return True


def test_a_kernels_fault_reaches_every_later_call_on_every_rank(host_library):
    assert all(run_ranks(2, stall, host_library))


def test_two_shots_are_for_larger_messages_on_more_ranks():
    sizes = [256 << 10, 512 << 10, 8 << 20]
    chosen = [[choose_shots(ranks, size) for size in sizes] for ranks in (2, 4, 8)]
    assert chosen == [[1, 1, 1], [1, 1, 2], [1, 2, 2]]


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
