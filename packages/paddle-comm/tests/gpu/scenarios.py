"""The bodies of test_kernels.py. Each runs in a new process, since a trap ends all GPU use."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import product

import numpy as np
import pytest

from paddle_comm import CommError
from paddle_comm._backends.cuda.library import DTYPES, Kind, Work

from .cases import Case, every_kernel, extremes
from .machine import CudaError, Machine

SMALL = Kind.ALL_REDUCE, "float32", (3, 100), 1


def make_cases(machine, size, calls):
    """Return a list of cases for each rank."""
    return [[Case(machine, rank, size, *call) for call in calls] for rank in range(size)]


def check_all(cases):
    for same_call in zip(*cases, strict=True):
        assert len({case.check() for case in same_call}) == 1, "the ranks' bits differ"


def results(machine, size):
    """Each rank queues all its calls before the next rank starts, so the first ones run ahead."""
    # The last takes several rounds.
    shapes = [(1, 1), (5, 37), (4, 64), (67, 8200) if machine.is_real else (7, 520)]
    calls = list(every_kernel(shapes if size == 2 or machine.is_real else shapes[1::2]))
    for dtype, shots in product(DTYPES, (1, 2)):
        calls.append((Kind.ALL_REDUCE, dtype, (1, 999), shots, extremes))
    if machine.is_real and size == 2:
        calls += [(kind, "float32", (257, 8192), 2) for kind in Kind]
    endpoints, streams = machine.team(range(size))
    cases = make_cases(machine, size, calls)
    for endpoint, stream, own in zip(endpoints, streams, cases, strict=True):
        for case in own:
            endpoint.launch(stream, case.work)
    machine.wait(*streams)
    check_all(cases)


def a_row_alone_and_in_a_batch(machine):
    endpoints, streams = machine.team(range(3))
    call = Kind.ALL_REDUCE_RMS_NORM, "float32", (9, 1001), 2
    batch = [Case(machine, rank, 3, *call) for rank in range(3)]
    last_rows = []
    for rows, shots in (9, 2), (1, 1):
        skipped = (9 - rows) * 1001 * 4
        for case in batch:
            case.refill(0)
        for endpoint, stream, case in zip(endpoints, streams, batch, strict=True):
            tensor, other = case.work.tensor + skipped, case.work.other + skipped
            work = case.work._replace(rows=rows, shots=shots, tensor=tensor, other=other)
            endpoint.launch(stream, work)
        machine.wait(*streams)
        last_rows.append(machine.get(batch[0].work.tensor, np.empty((9, 1001), "f4"))[-1])
    np.testing.assert_array_equal(*last_rows)


def graphs(machine):
    """Replays see new inputs, and mix with eager calls, which change the rounds' parity."""
    endpoints, streams = machine.team(range(3))
    captured = make_cases(machine, 3, list(every_kernel([(5, 300)]))[::2])
    eager = make_cases(machine, 3, [SMALL])
    replayable = [
        machine.capture(endpoint, stream, [case.work for case in own])
        for endpoint, stream, own in zip(endpoints, streams, captured, strict=True)
    ]
    for seed in range(1, 6):
        for own in captured + eager:
            for case in own:
                case.refill(seed)
        for rank, (endpoint, stream) in enumerate(zip(endpoints, streams, strict=True)):
            machine.replay(replayable[rank], stream)
            if seed % 2:
                endpoint.launch(stream, eager[rank][0].work)
        machine.wait(*streams)
        check_all(captured)
        if seed % 2:
            check_all(eager)


def changing_streams(machine):
    endpoints, streams = machine.team(range(2))
    spares = [machine.new_stream() for _ in endpoints]
    ones = np.ones(100, "f4")
    tensors = [machine.put(ones) for _ in endpoints]
    for endpoint, tensor, *pair in zip(endpoints, tensors, streams, spares, strict=True):
        for step in range(10):
            endpoint.launch(pair[step % 2], Work(Kind.ALL_REDUCE, "float32", 1, 100, tensor))
    machine.wait(*streams, *spares)
    for tensor in tensors:
        np.testing.assert_array_equal(machine.get(tensor, ones), ones * 2**10)


def a_missed_deadline(machine, how):
    (endpoint, _), (stream, _) = machine.team([4, 6], seconds=0.05, traps=how != "without a trap")
    work = Case(machine, 0, 2, *SMALL).work
    graph = machine.capture(endpoint, stream, [work])
    with suppress(CommError, CudaError):  # on a busy host, the trap can come before the return
        if how == "in a replay":
            machine.replay(graph, stream)
        else:
            endpoint.launch(stream, work)
    if how == "without a trap":
        machine.wait(stream)
    else:
        with pytest.raises(CudaError):
            machine.wait(stream)
        with pytest.raises(CudaError):
            machine.get(work.tensor, np.empty((3, 100), "f4"))
    for call in endpoint.check, lambda: endpoint.launch(stream, work):
        with pytest.raises(CommError, match="rank 4 found that rank 6 did not join"):
            call()


def a_disagreement(machine, difference):
    endpoints, streams = machine.team(range(2), traps=False)
    works = [Case(machine, rank, 2, *SMALL).work for rank in range(2)]
    if difference == "order":
        captured = [
            [machine.capture(endpoint, stream, [work]) for _ in range(2)]
            for endpoint, stream, work in zip(endpoints, streams, works, strict=True)
        ]
        for rank, stream in enumerate(streams):
            machine.replay(captured[rank][rank], stream)
    else:
        other_value = {"columns": 99, "dtype": "float16", "shots": 2}[difference]
        endpoints[0].launch(streams[0], works[0])
        endpoints[1].launch(streams[1], works[1]._replace(**{difference: other_value}))
    machine.wait(*streams)
    for endpoint in endpoints:
        with pytest.raises(CommError, match=r"found that rank \d differs"):
            endpoint.check()


def two_replays_at_once(machine):
    """The peer is absent, so whichever starts first is still waiting when the other does."""
    (endpoint, _), streams = machine.team(range(2), traps=False)
    work = Case(machine, 0, 2, *SMALL).work
    replayable = [machine.capture(endpoint, stream, [work]) for stream in streams]
    for graph, stream in zip(replayable, streams, strict=True):
        machine.replay(graph, stream)
    machine.wait(*streams)
    with pytest.raises(CommError, match="rank 0 ran two GPU collectives of one communicator"):
        endpoint.check()


def bad_arguments(machine):
    for names in [0], range(9):
        with pytest.raises(CommError, match="2 to 8 ranks"):
            machine.endpoint(0, names)
    work = Work(Kind.ALL_REDUCE, "float32", 1, 1, 0)
    with pytest.raises(CommError, match="not every peer is connected"):
        machine.endpoint(0, range(2)).launch(0, work)
    with pytest.raises(CommError, match="another version"):
        machine.endpoint(0, range(2)).connect(1, machine.endpoint(1, range(3)).address())
    (endpoint, _), _ = machine.team(range(2))
    for rows, columns in (0, 4), (2**14, 2**14 + 1), (2**40, 2**40):
        with pytest.raises(CommError, match="one element to 1 GiB"):
            endpoint.launch(0, work._replace(rows=rows, columns=columns))


def processes(machine, devices):
    context = multiprocessing.get_context("spawn")
    pipes = context.Pipe()
    with ProcessPoolExecutor(1, context) as pool:
        peer = pool.submit(one_process, machine.path, machine.is_real, 1, devices[1], pipes[1])
        ours = one_process(machine.path, machine.is_real, 0, devices[0], pipes[0])
        assert ours == peer.result()


def one_process(library, is_real, rank, device, pipe):
    def trade(message):
        pipe.send(message)
        assert pipe.poll(200), "the other process failed"
        return pipe.recv()

    machine = Machine(library, is_real)
    endpoint = machine.endpoint(rank, range(2), device)
    endpoint.connect(1 - rank, trade(endpoint.address()))
    stream = machine.new_stream()
    shapes = [(3, 50), (67, 8200)] if is_real else [(3, 50)]
    cases = [Case(machine, rank, 2, *call) for call in every_kernel(shapes)]
    graph = machine.capture(endpoint, stream, [case.work for case in cases])
    for case in cases:
        endpoint.launch(stream, case.work)
    machine.wait(stream)
    bits = [case.check() for case in cases]
    for case in cases:
        case.refill(1)
    machine.replay(graph, stream)
    machine.wait(stream)
    bits += [case.check() for case in cases]
    trade("done")
    return bits
