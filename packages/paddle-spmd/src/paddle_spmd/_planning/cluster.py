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
    """What joins the devices along one mesh axis."""

    bandwidth: float
    """Bytes a second that each device can send."""
    latency: float
    """Seconds for each hop round the ring."""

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
    """An op takes the longer of its arithmetic and its memory traffic. Nothing overlaps."""

    flops: float
    """That a device sustains in 16-bit products. Each doubling of the width halves it."""
    memory_bandwidth: float
    """Bytes a second."""
    link: Link
    """For the mesh axes that `links` does not name."""
    links: Mapping[str, Link] = field(default_factory=dict)
    device: str = "gpu"
    """`gpu`, `cpu`, or `any` for a plan that must run on both. A CPU lacks some collectives."""

    def __post_init__(self) -> None:
        _check("flops", self.flops)
        _check("memory_bandwidth", self.memory_bandwidth)
        if self.device not in ("gpu", "cpu", "any"):
            raise ValueError(f"device must be 'gpu', 'cpu' or 'any', not {self.device!r}")

    @staticmethod
    def preset(name: str = "default", /, **links: Link | str) -> "Cluster":
        """Such as `Cluster.preset("h100", dp="infiniband400")`, with a link for any mesh axis."""
        chosen = {axis: find_link(link) for axis, link in links.items()}
        if name.lower() not in PRESETS:
            raise ValueError(f"there is no cluster preset {name!r}. They are: {', '.join(PRESETS)}")
        return replace(PRESETS[name.lower()], links=chosen)

    def check(self, mesh: Mesh) -> None:
        if strays := self.links.keys() - mesh.keys():
            raise ValueError(f"the cluster has a link for {min(strays)!r}, which {mesh} lacks")

    def collective_seconds(self, kind: str, axis: str, size: int, mesh: Mesh) -> float:
        link, devices = self.links.get(axis, self.link), mesh[axis]
        hops = (devices - 1) * (2 if kind == "all_reduce" else 1)
        return hops * link.latency + bytes_sent(kind, size, devices) / link.bandwidth

    def op_seconds(self, flops: float, itemsize: int, traffic: int) -> float:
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
