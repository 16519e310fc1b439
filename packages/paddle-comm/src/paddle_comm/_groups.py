"""Finds Paddle's groups of ranks."""

import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.communication.group import Group

from paddle_comm._errors import CommError


def world_group() -> Group | None:
    """Return the group of all ranks, or None for a process that runs alone."""
    if dist.is_initialized():
        return dist.get_group(0)
    if dist.get_world_size() > 1:
        raise CommError("call paddle.distributed.init_parallel_env() before any collective")
    return None


def model_parallel_group() -> Group | None:
    """Return fleet's model-parallel group, or the group of all ranks if there is none."""
    try:
        topology = fleet.get_hybrid_communicate_group()
    except (AssertionError, AttributeError):  # Paddle raises these before fleet.init.
        return world_group()
    group: Group = topology.get_model_parallel_group()
    return group


def size_of(group: Group | None) -> int:
    """Return the number of ranks in a group, after checking that this rank is a member."""
    if group is None:
        return 1
    if not isinstance(group, Group):
        raise TypeError(f"expected a group from paddle.distributed.new_group, not {group!r}")
    # Paddle reports the rank -1 for a non-member, but also for the only member of a group of one.
    if group.rank < 0 and dist.get_rank() not in group.ranks:
        raise CommError(f"rank {dist.get_rank()} is not in the group of ranks {group.ranks}")
    return len(group.ranks)


def rank_in(group: Group | None) -> int:
    """Return this process's rank within a group."""
    return 0 if group is None or size_of(group) == 1 else int(group.rank)
