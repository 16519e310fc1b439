"""The names that pickles from 0.1.0 look up in `paddle_spmd._cluster`."""

from paddle_spmd._planning.cluster import Cluster, Link

__all__ = ["Cluster", "Link"]
