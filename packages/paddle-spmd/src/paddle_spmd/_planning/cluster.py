"""The hardware, and the cost model that `propagate`, `search` and `estimate` share."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import ceil, isfinite, log2
from typing import NamedTuple

from paddle_spmd._inference.reshard import bytes_sent
from paddle_spmd._sharding import Mesh


def _check(name: str, number: float, *, may_be_zero: bool = False) -> None:
    is_number = isinstance(number, int | float) and isfinite(number)
    if not (is_number and (number >= 0 if may_be_zero else number > 0)):
        raise ValueError(f"{name} must be a positive number, not {number!r}")


@dataclass(frozen=True)
class Link:
    """The connection between the devices along one mesh axis.

    Attributes:
        bandwidth: The bytes per second that each device can send.
        latency: The seconds for each hop around the ring.

    Raises:
        ValueError: The bandwidth is not a positive number, or the latency is negative or not
            finite.

    Example:
        ```python
        from paddle_spmd import Cluster, Link

        cluster = Cluster.preset("h100", dp=Link(bandwidth=25e9, latency=10e-6))
        print(cluster.links["dp"].latency)  # 1e-05
        ```
    """

    bandwidth: float
    latency: float

    def __post_init__(self) -> None:
        _check("bandwidth", self.bandwidth)
        _check("latency", self.latency, may_be_zero=True)


LINKS = {
    "nvlink3": Link(300e9, 2e-6),
    "nvlink4": Link(450e9, 2e-6),
    "pcie4": Link(32e9, 5e-6),
    "infiniband200": Link(25e9, 10e-6),
    "infiniband400": Link(50e9, 10e-6),
    "ethernet100": Link(12.5e9, 30e-6),
    "loopback": Link(2e9, 50e-6),
}


_BUCKET_BYTES = 25 * 2**20
"""Frameworks send small weights and gradients together. This is `DataParallel`'s bucket size."""


_LAUNCH_SECONDS = 5e-6
"""About the time that CUDA takes to launch a kernel."""


class Group(NamedTuple):
    """The devices that take part in a collective: `size` ranks, `stride` apart, out of `world`."""

    size: int
    stride: int
    world: int


@dataclass(frozen=True)
class Cluster:
    """The hardware on which a plan's time is modelled.

    An op takes the longer of its arithmetic and its memory traffic. A collective whose devices are
    in several nodes pays for the network. Collectives of weights and of their gradients are
    bucketed, and overlap with computation. Most users need only `Cluster.preset`.

    Attributes:
        flops: The operations per second that a device sustains in 16-bit matrix products. Each
            doubling of the dtype's width halves it.
        memory_bandwidth: A device's memory bandwidth, in bytes per second.
        link: The link between the devices of one node.
        links: The links of particular mesh axes, which override `link` and `network`.
        device: `gpu`, `cpu`, or `any` for a plan that must run on both. Paddle lacks some
            collectives on a CPU.
        memory_bytes: The memory that a job can use on each device, or None if it is not known.
        devices_per_node: How many consecutive ranks share a node. None means all of them.
        network: Each device's link to the other nodes. By default it is `link`.
        peak_flops: The maker's 16-bit peak, to which `mfu` is relative. By default it is `flops`.
        attention_efficiency: The share of `flops` that a flash attention kernel sustains.
        link_efficiency: The share of a link's bandwidth that a collective achieves.
        launch_seconds: The fixed cost of each kernel.
        overlap: The share of an overlapped collective's time that computation can hide.

    Raises:
        ValueError: A rate is not a positive number, or the device is unknown.

    Example:
        ```python
        from paddle_spmd import Cluster, Link, Mesh

        cluster = Cluster(flops=100e12, memory_bandwidth=1e12, link=Link(1e9, latency=0))
        print(cluster.collective_seconds("all_reduce", "dp", 10**9, Mesh(dp=4)))  # 1.5
        ```
    """

    flops: float
    memory_bandwidth: float
    link: Link
    links: Mapping[str, Link] = field(default_factory=dict)
    device: str = "gpu"
    memory_bytes: float | None = None
    devices_per_node: int | None = None
    network: Link | None = None
    peak_flops: float | None = None
    attention_efficiency: float = 1.0
    link_efficiency: float = 1.0
    launch_seconds: float = 0.0
    overlap: float = 0.9

    def __post_init__(self) -> None:
        for name in "flops", "memory_bandwidth", "attention_efficiency", "link_efficiency":
            _check(name, getattr(self, name))
        for name in "memory_bytes", "devices_per_node", "peak_flops":
            if getattr(self, name) is not None:
                _check(name, getattr(self, name))
        _check("launch_seconds", self.launch_seconds, may_be_zero=True)
        if not 0 <= self.overlap <= 1:
            raise ValueError(f"overlap must be from 0 to 1, not {self.overlap!r}")
        if self.device not in ("gpu", "cpu", "any"):
            raise ValueError(f"device must be 'gpu', 'cpu' or 'any', not {self.device!r}")

    @staticmethod
    def preset(name: str = "default", /, **links: Link | str) -> "Cluster":
        """Look up a built-in cluster.

        Args:
            name: `a100`, `a100-40gb`, `h100`, `h200`, `cpu`, or `default`, which is an A100 and
                allows only plans that also run on a CPU. A node has 8 GPUs.
            **links: The link of any mesh axis, as a `Link` or as one of `nvlink3`, `nvlink4`,
                `pcie4`, `infiniband200`, `infiniband400`, `ethernet100` and `loopback`.

        Returns:
            The cluster.

        Raises:
            ValueError: There is no cluster or link of that name.

        Example:
            ```python
            from paddle_spmd import Cluster

            cluster = Cluster.preset("h100", dp="infiniband400")
            print(cluster.links["dp"].bandwidth / 1e9)  # 50.0
            ```
        """
        chosen = {axis: find_link(link) for axis, link in links.items()}
        if name.lower() not in PRESETS:
            raise ValueError(f"there is no cluster preset {name!r}. They are: {', '.join(PRESETS)}")
        return replace(PRESETS[name.lower()], links=chosen)

    def check(self, mesh: Mesh) -> None:
        """Check that every axis in `links` is an axis of a mesh.

        Args:
            mesh: The devices.

        Raises:
            ValueError: `links` names an axis that the mesh lacks.
        """
        if strays := self.links.keys() - mesh.keys():
            raise ValueError(f"the cluster has a link for {min(strays)!r}, which {mesh} lacks")

    def collective_seconds(self, kind: str, axis: str, size: int, mesh: Mesh) -> float:
        """Model the time of one collective.

        Args:
            kind: `all_reduce`, `reduce_scatter`, `all_gather` or `all_to_all`.
            axis: The mesh axis whose devices take part.
            size: The bytes of each device's input.
            mesh: The devices.

        Returns:
            The time in seconds.
        """
        return group_seconds(self, kind, size, group_of(mesh, axis), link=self.links.get(axis))

    def op_seconds(self, flops: float, itemsize: int, traffic: float) -> float:
        """Model the time of one op on one device.

        Args:
            flops: The op's floating-point operations.
            itemsize: The bytes of one element of its operands.
            traffic: The bytes that it reads and writes.

        Returns:
            The time in seconds.
        """
        busy = max(flops * max(itemsize / 2, 1) / self.flops, traffic / self.memory_bandwidth)
        return busy + self.launch_seconds if busy else 0.0


def group_of(mesh: Mesh, axis: str) -> Group:
    """Return the devices along an axis. Ranks are numbered with the last axis varying fastest."""
    inner = list(mesh)[list(mesh).index(axis) + 1 :]
    return Group(mesh[axis], mesh.devices(inner), mesh.devices(mesh))


def members_per_node(cluster: Cluster, group: Group) -> int:
    """Return how many devices of a group share a node, for the group that is split the most."""
    node, span = cluster.devices_per_node, group.size * group.stride
    if node is None or group.world <= node or node % span == 0:
        return group.size
    if span < node:  # the groups do not tile a node, so one of them straddles two
        return max(group.size // 2, 1)
    return max(node // group.stride, 1)


def group_seconds(
    cluster: Cluster,
    kind: str,
    size: float,
    group: Group,
    *,
    link: Link | None = None,
    is_bucketed: bool = False,
) -> float:
    """Model one collective, or one `send` to the next device of the group.

    Args:
        cluster: The hardware.
        kind: The collective.
        size: The bytes of each device's input.
        group: The devices.
        link: One link for the whole group, in the place of the cluster's two.
        is_bucketed: Whether the tensor shares a bucket, and so its latency, with others.
    """
    if group.size == 1:
        return 0.0
    near, far = link or cluster.link, link or cluster.network or cluster.link
    members = members_per_node(cluster, group)
    if kind == "send":
        used = near if members == group.size else far
        return used.latency + size / (used.bandwidth * cluster.link_efficiency)

    sent = bytes_sent(kind, size, group.size)
    transfer = sent / near.bandwidth
    if members < group.size:
        # A ring leaves each node over the network cards of all its members together. In an
        # all-to-all, each device sends most of its input over its own card.
        leaving = size * (1 - members / group.size) if kind == "all_to_all" else sent / members
        transfer = max(transfer, leaving / far.bandwidth)
    # The latency is that of a ring within each node, and of a tree across the nodes.
    latency = (members - 1) * near.latency + ceil(log2(group.size / members)) * far.latency
    if kind == "all_reduce":
        latency *= 2
    if is_bucketed:
        full_size = size * group.size if kind == "all_gather" else size
        latency *= min(full_size / _BUCKET_BYTES, 1)
    return latency + transfer / cluster.link_efficiency


def exposed_seconds(cluster: Cluster, communication: float, computation: float) -> float:
    """Return the time that overlapped collectives add to the computation that they run beside."""
    return communication - min(cluster.overlap * communication, computation)


def as_cluster(cluster: Cluster | str) -> Cluster:
    return cluster if isinstance(cluster, Cluster) else Cluster.preset(str(cluster))


def find_link(link: Link | str) -> Link:
    if isinstance(link, Link):
        return link
    if str(link).lower() not in LINKS:
        raise ValueError(f"there is no link preset {link!r}. They are: {', '.join(LINKS)}")
    return LINKS[link.lower()]


class Efficiencies(NamedTuple):
    """Every fitted constant. `benchmarks/bench_published_runs.py --fit` computes them."""

    a100_matmul: float = 0.785
    """The share of an A100's peak FLOP/s that a large matrix product sustains."""
    h100_matmul: float = 0.545
    attention: float = 0.315
    """The share of that rate that flash attention sustains."""
    memory: float = 0.715
    """The share of the peak memory bandwidth that an element-wise kernel achieves."""
    link: float = 0.645
    """The share of a link's bandwidth that a collective achieves."""


def make_presets(fitted: Efficiencies) -> dict[str, Cluster]:
    """Combine the makers' dense peaks with the fitted constants."""

    def gpu(peak: float, share: float, bandwidth: float, memory: float, *links: str) -> Cluster:
        return Cluster(
            flops=peak * share,
            memory_bandwidth=bandwidth * fitted.memory,
            link=LINKS[links[0]],
            # A card of "80 GB" has about 85e9 bytes. The rest goes to CUDA and to fragmentation.
            memory_bytes=memory,
            devices_per_node=8,
            network=LINKS[links[1]],
            peak_flops=peak,
            attention_efficiency=fitted.attention,
            link_efficiency=fitted.link,
            launch_seconds=_LAUNCH_SECONDS,
        )

    a100 = gpu(312e12, fitted.a100_matmul, 2.039e12, 80e9, "nvlink3", "infiniband200")
    return {
        "default": replace(a100, device="any"),
        "a100": a100,
        "a100-40gb": gpu(312e12, fitted.a100_matmul, 1.555e12, 40e9, "nvlink3", "infiniband200"),
        "h100": gpu(989e12, fitted.h100_matmul, 3.35e12, 80e9, "nvlink4", "infiniband400"),
        "h200": gpu(989e12, fitted.h100_matmul, 4.8e12, 141e9, "nvlink4", "infiniband400"),
        "cpu": Cluster(200e9, 20e9, LINKS["loopback"], device="cpu", overlap=0.0),
    }


PRESETS = make_presets(Efficiencies())
