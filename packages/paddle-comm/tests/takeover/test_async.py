"""Asynchronous calls complete in the orders that work on NCCL. Blocking calls would deadlock."""

import threading

import paddle
import paddle.distributed as dist
import pytest

from paddle_comm import CommError

LARGE = 400_000  # more than a ring holds

each_layout = pytest.mark.parametrize("hosts", ["aa", "ab"])


def own(count=LARGE, scale=1):
    return paddle.full([count], scale * (dist.get_rank() + 1.0))


def distinct(*tensors):
    return [tensor.unique().tolist() for tensor in tensors]


def start_in_opposite_orders(name):
    groups = [dist.new_group([0, 1]) for _ in range(2)]
    results, tasks = [own(), own(scale=10)], []
    for index in (0, 1) if dist.get_rank() == 0 else (1, 0):
        x, options = results[index], {"group": groups[index], "sync_op": False}
        if name == "all_reduce":
            tasks.append(dist.all_reduce(x, **options))
        elif name == "all_gather":
            results[index] = [paddle.zeros_like(x) for _ in range(2)]
            tasks.append(dist.all_gather(results[index], x, **options))
        else:
            results[index] = [paddle.zeros_like(x) for _ in range(2)]
            tasks.append(dist.alltoall(results[index], [x, x], **options))
    for task in reversed(tasks):
        task.wait()
    return distinct(*(x if name == "all_reduce" else paddle.concat(x) for x in results))


@each_layout
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("all_reduce", [[3], [30]]),
        ("all_gather", [[1, 2], [10, 20]]),
        ("alltoall", [[1, 2], [10, 20]]),
    ],
)
def test_two_groups_in_opposite_orders(backend_ranks, hosts, name, expected):
    assert backend_ranks(hosts, start_in_opposite_orders, name) == [expected] * 2


def receive_before_sending(is_batched):
    peer, received = 1 - dist.get_rank(), [paddle.zeros([LARGE]) for _ in range(2)]
    calls = [(dist.irecv, x) for x in received] + [(dist.isend, own(scale=k)) for k in (1, 10)]
    if is_batched:
        tasks = dist.batch_isend_irecv([dist.P2POp(call, x, peer) for call, x in calls])
    else:
        tasks = [call(x, peer) for call, x in calls]
    for task in reversed(tasks):
        task.wait()
    return distinct(*received)


@each_layout
@pytest.mark.parametrize("is_batched", [False, True])
def test_both_ranks_receive_first(backend_ranks, hosts, is_batched):
    assert backend_ranks(hosts, receive_before_sending, is_batched) == [[[2], [20]], [[1], [10]]]


def coalesce_on_the_compute_stream():
    group, peer, received = dist.get_group(), 1 - dist.get_rank(), paddle.zeros([LARGE])
    group.process_group._start_coalescing()  # as fleet's pipelines do
    group.process_group.recv_on_calc_stream(received, peer)
    group.process_group.send_on_calc_stream(own(), peer)
    group.process_group._end_coalescing()
    return distinct(received)


@each_layout
def test_synchronous_calls_in_a_batch_wait_at_its_end(backend_ranks, hosts):
    assert backend_ranks(hosts, coalesce_on_the_compute_stream) == [[[2]], [[1]]]


def exchange_with_every_rank():
    received = [paddle.zeros([4]) for _ in range(2)]
    calls = [dist.P2POp(dist.irecv, received[peer], peer) for peer in range(2)]
    calls += [dist.P2POp(dist.isend, own(4, 10**peer), peer) for peer in range(2)]
    for task in dist.batch_isend_irecv(calls):
        task.wait()
    return distinct(*received)


@each_layout
def test_a_batch_may_include_the_rank_itself(backend_ranks, hosts):
    assert backend_ranks(hosts, exchange_with_every_rank) == [[[1], [2]], [[10], [20]]]


def talk_during_a_collective():
    x, message = own(), own(1)
    if dist.get_rank() == 0:
        task = dist.all_reduce(x, sync_op=False)
        was_pending = not task.is_completed()  # rank 1 joins only after the message
        dist.send(message, 1)
        task.wait()
        assert was_pending
        assert task.is_completed()
    else:
        dist.recv(message, 0)
        dist.all_reduce(x)
    return distinct(x, message)


@each_layout
def test_a_message_passes_a_pending_collective(backend_ranks, hosts):
    assert backend_ranks(hosts, talk_during_a_collective) == [[[3], [1]]] * 2


def use_a_pending_result(kind):
    """Rank 1 starts to fill `x`, and at once passes it on. NCCL orders the two on one stream."""
    x, group, other = own(), dist.new_group(), dist.new_group()
    if dist.get_rank() == 1:
        first = dist.all_reduce(x, group=group, sync_op=False) if kind == "sum-send" else None
        first = first or dist.irecv(x, 0, group)
        timer = threading.Timer(0.05, dist.barrier, [other])  # Only then does rank 0 take part.
        timer.start()
        is_summed = kind == "recv-sum"
        (
            dist.all_reduce(x, group=group, sync_op=False) if is_summed else dist.isend(x, 0, group)
        ).wait()
        first.wait()
        timer.join()
    else:
        dist.barrier(other)
        dist.all_reduce(x, group=group) if kind == "sum-send" else dist.send(x, 1, group)
        dist.all_reduce(x, group=group) if kind == "recv-sum" else dist.recv(x, 1, group)
    return distinct(x)


@each_layout
@pytest.mark.parametrize(("kind", "expected"), [("recv-send", 1), ("recv-sum", 2), ("sum-send", 3)])
def test_a_call_sees_the_result_of_an_earlier_one(backend_ranks, hosts, kind, expected):
    assert backend_ranks(hosts, use_a_pending_result, kind) == [[[expected]]] * 2


def queue_and_then_block():
    x = own()
    tasks = [dist.all_reduce(x, sync_op=False) for _ in range(3)]
    dist.all_reduce(x)
    assert all(task.is_completed() for task in tasks)
    return distinct(x)


@each_layout
def test_a_groups_calls_keep_their_order(backend_ranks, hosts):
    assert backend_ranks(hosts, queue_and_then_block) == [[[24]]] * 2


def drop_tasks_and_tensors():
    dist.all_reduce(x := own(), sync_op=False)  # which is complete on return under gloo
    seen = distinct(x)
    dist.all_reduce(own(), sync_op=False).wait()  # only the task holds this tensor

    sent = own()
    dist.send(sent, 1 - dist.get_rank())
    sent.zero_()
    dist.barrier()
    dist.recv(sent, 1 - dist.get_rank())
    return seen + distinct(sent)


@each_layout
def test_a_dropped_task_is_waited_for_and_a_sent_tensor_is_free(backend_ranks, hosts):
    assert backend_ranks(hosts, drop_tasks_and_tensors) == [[[3], [2]], [[3], [1]]]


def gather_in_opposite_orders():
    groups, parts, tasks = [dist.new_group() for _ in range(2)], [], []
    for root in (0, 1) if dist.get_rank() == 0 else (1, 0):
        own_parts = parts if root == dist.get_rank() else None
        tasks.append(dist.gather(own(), own_parts, root, groups[root], sync_op=False))
    for task in tasks:
        task.wait()
    return distinct(*parts)


@each_layout
def test_each_rank_first_starts_the_gather_of_which_it_is_the_root(backend_ranks, hosts):
    assert backend_ranks(hosts, gather_in_opposite_orders) == [[[1], [2]]] * 2


WAITS = {
    "device": lambda x, group: paddle.device.synchronize(),
    "cuda": lambda x, group: paddle.device.cuda.synchronize(),
    "wait": lambda x, group: dist.wait(x, group, use_calc_stream=False),
}


def wait_without_the_task(name):
    group, x = dist.new_group(), own()
    task = dist.all_reduce(x, group=group, sync_op=False)
    WAITS[name](x, group)
    assert task.is_completed()

    task = dist.all_reduce(own(1 + dist.get_rank()), group=group, sync_op=False)
    with pytest.raises(CommError, match="the ranks disagree"):
        WAITS[name](x, group)
    dist.destroy_process_group(group)
    return distinct(x)


@pytest.mark.parametrize("name", WAITS)
def test_synchronizing_waits_for_pending_calls_and_raises_their_errors(backend_ranks, name):
    assert backend_ranks("aa", wait_without_the_task, name) == [[[3]]] * 2
