"""The hardware that a plan's time is modelled on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import isfinite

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


@dataclass(frozen=True)
class Cluster:
    """The hardware on which a plan's time is modelled.

    An op takes the longer of its arithmetic and its memory traffic. Collectives run on a ring, and
    never overlap with computation. Most users need only `Cluster.preset`.

    Attributes:
        flops: The operations per second that a device sustains in 16-bit matrix products. Each
            doubling of the dtype's width halves it.
        memory_bandwidth: A device's memory bandwidth, in bytes per second.
        link: The link for the mesh axes that `links` does not name.
        links: The links of particular mesh axes.
        device: `gpu`, `cpu`, or `any` for a plan that must run on both. Paddle lacks some
            collectives on a CPU.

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

    def __post_init__(self) -> None:
        _check("flops", self.flops)
        _check("memory_bandwidth", self.memory_bandwidth)
        if self.device not in ("gpu", "cpu", "any"):
            raise ValueError(f"device must be 'gpu', 'cpu' or 'any', not {self.device!r}")

    @staticmethod
    def preset(name: str = "default", /, **links: Link | str) -> "Cluster":
        """Look up a built-in cluster.

        Args:
            name: `a100`, `h100`, `cpu`, or `default`, which has an A100's speeds and allows only
                plans that also run on a CPU.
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
        link, devices = self.links.get(axis, self.link), mesh[axis]
        hops = (devices - 1) * (2 if kind == "all_reduce" else 1)
        return hops * link.latency + bytes_sent(kind, size, devices) / link.bandwidth

    def op_seconds(self, flops: float, itemsize: int, traffic: int) -> float:
        """Model the time of one op on one device.

        Args:
            flops: The op's floating-point operations.
            itemsize: The bytes of one element of its operands.
            traffic: The bytes that it reads and writes.

        Returns:
            The time in seconds.
        """
        return max(flops * max(itemsize / 2, 1) / self.flops, traffic / self.memory_bandwidth)


def find_link(link: Link | str) -> Link:
    if isinstance(link, Link):
        return link
    if str(link).lower() not in LINKS:
        raise ValueError(f"there is no link preset {link!r}. They are: {', '.join(LINKS)}")
    return LINKS[link.lower()]


# Half of the makers' dense peaks, which is about what a well-tuned training job sustains.
_A100 = Cluster(312e12 / 2, 2.0e12, LINKS["nvlink3"])
PRESETS = {
    "default": replace(_A100, device="any"),
    "a100": _A100,
    "h100": Cluster(989e12 / 2, 3.35e12, LINKS["nvlink4"]),
    "cpu": Cluster(200e9, 20e9, LINKS["loopback"], device="cpu"),
}
