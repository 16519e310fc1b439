"""A group that spans nodes pays for the network, and weights' collectives overlap."""

from dataclasses import replace

import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

from paddle_spmd import Cluster, Link, Mesh, propagate, trace
from tests.marks import cases
from tests.models import linear

NODES = Cluster(1e6, 1e30, Link(1000, 0), devices_per_node=4, network=Link(10, 0))


@cases(
    ("kind", "axis", "mesh", "seconds"),
    {
        "within_a_node": ("reduce_scatter", "mp", Mesh(dp=2, mp=4), 750 / 1000),
        "one_card": ("reduce_scatter", "dp", Mesh(dp=2, mp=4), 500 / 10),
        "four_cards": ("reduce_scatter", "mp", Mesh(mp=8), 875 / 40),
        "two_cards": ("all_reduce", "dp", Mesh(dp=4, mp=2), 1500 / 20),
        "all_to_all": ("all_to_all", "mp", Mesh(mp=8), 500 / 10),
        "one_node_in_all": ("reduce_scatter", "mp", Mesh(mp=3), 2000 / 3 / 1000),
    },
)
def test_a_collective_takes_the_time_of_its_slowest_link(kind, axis, mesh, seconds):
    assert NODES.collective_seconds(kind, axis, 1000, mesh) == pytest.approx(seconds)


def test_a_named_link_overrides_the_nodes():
    cluster = replace(NODES, links={"mp": Link(1000, 0)})
    assert cluster.collective_seconds("reduce_scatter", "mp", 1000, Mesh(mp=8)) == 0.875


@pytest.mark.parametrize("bandwidth", [1e3, 1e6], ids=["outlasts_the_compute", "hidden"])
def test_gradients_are_reduced_beside_the_computation(bandwidth):
    with paddle.LazyGuard():
        model = nn.Sequential(linear(16, 16), linear(16, 16))
    graph = trace(model, [InputSpec([8, 16], name="x")], training=True)

    def plan(**changes):
        cluster = replace(Cluster(1e6, 1e30, Link(bandwidth, 0)), **changes)
        return propagate(graph, Mesh(dp=2), {"x": ("dp", None)}, cluster=cluster)

    overlapped, serial, compute = plan(), plan(overlap=0), plan(link=Link(1e30, 0)).seconds
    assert overlapped.collectives == serial.collectives
    reductions = 2 * 16 * 16 * 4 / bandwidth
    assert serial.seconds - overlapped.seconds == pytest.approx(min(0.9 * reductions, compute))
