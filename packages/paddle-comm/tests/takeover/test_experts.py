"""Tokens reach experts on other ranks, and `MoELayer` computes what a loop over them does."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed.models.moe.utils import _random_routing
from paddle.distributed.utils.moe_utils import global_gather, global_scatter
from paddle.incubate.distributed.models.moe import MoELayer
from paddle.incubate.distributed.models.moe.utils import limit_by_capacity

from .serial import WIDTH, assert_close, batches, own_rows

pytestmark = pytest.mark.slow


def route_tokens():
    rank = dist.get_rank()
    counts = np.array([[[2, 0], [1, 1]], [[1, 3], [0, 1]]])  # by sender, receiver and expert
    tokens = np.split(np.arange(9.0), [4])[rank]
    x = paddle.to_tensor(np.stack([tokens, tokens], 1), "float32", stop_gradient=False)
    sent, received = (paddle.to_tensor(own.ravel()) for own in (counts[rank], counts[:, rank]))
    group = dist.new_group()
    routed = global_scatter(x, sent, received, group)
    back = global_gather(routed * (rank + 1), sent, received, group)
    back.sum().backward()
    assert_close(back, x * x.grad)
    return routed[:, 0].tolist(), x.grad[:, 0].tolist()


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_tokens_go_to_their_experts_and_back(backend_ranks, hosts):
    assert backend_ranks(hosts, route_tokens) == [
        [[0, 1, 4, 5, 6, 7], [1, 1, 2, 2]],
        [[2, 3, 8], [1, 1, 1, 1, 2]],
    ]


def mix_experts():
    paddle.seed(0)
    serial, rank = [nn.Linear(WIDTH, WIDTH) for _ in range(4)], dist.get_rank()
    paddle.seed(0)
    experts = nn.LayerList(nn.Linear(WIDTH, WIDTH) for _ in range(4))[2 * rank : 2 * rank + 2]
    layer = MoELayer(WIDTH, experts, {"type": "naive", "top_k": 2}, dist.new_group())

    whole = batches()[0][0]
    own = own_rows(whole)
    whole.stop_gradient = own.stop_gradient = False
    scores = layer.gate.gate(whole)
    weights = scores * (scores >= scores.sort(1)[:, -2:-1]).astype("float32")
    expected = sum(weights[:, i : i + 1] * expert(whole) for i, expert in enumerate(serial))
    result = layer(own.unsqueeze(0).clone())[0]
    assert_close(result, own_rows(expected))
    (expected.square().mean() * 2).backward()
    result.square().mean().backward()
    assert_close(own.grad, own_rows(whole.grad))
    for expert, twin in zip(experts, serial[2 * rank :], strict=False):
        assert_close(expert.weight.grad, twin.weight.grad)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_layer_of_experts(backend_ranks, hosts):
    backend_ranks(hosts, mix_experts)


def drop_tokens():
    choices = paddle.to_tensor([[[0, 1], [0, 1], [1, -1]], [[1, 0], [0, 1], [0, 1]]])
    kept = limit_by_capacity(choices[dist.get_rank()], 1, 2, 3, dist.new_group())[2]
    scores = paddle.to_tensor([[0.9, 0.1], [0.6, 0.4]])
    weak = _random_routing(choices[0, :2], scores, paddle.full([2], 0.5))
    assert weak.tolist() == [[0, -1], [0, 1]]
    # The gates that drop tokens run too.
    for gate in {"type": "gshard", "top_k": 2}, {"type": "switch", "top_k": 1}:
        layer = MoELayer(WIDTH, nn.LayerList([nn.Linear(WIDTH, WIDTH)]), gate, dist.new_group())
        assert layer(batches()[0][0].unsqueeze(0)).isfinite().all()
    return kept.tolist()


def test_each_expert_takes_its_capacity_in_rank_order(backend_ranks):
    assert backend_ranks("aa", drop_tokens) == [
        [[0, 1], [0, 1], [1, -1]],
        [[-1, 0], [-1, -1], [-1, -1]],
    ]
