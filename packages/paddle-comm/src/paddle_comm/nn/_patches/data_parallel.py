"""Keeps data parallelism from overwriting or averaging different shards.

`DataParallel` broadcasts rank 0's parameters to all ranks of the job, whichever group it was given.
"""

from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.nn import Layer

from paddle_comm._backends.base import place_for
from paddle_comm._private import patch, sync_parameters
from paddle_comm.nn._layout import Layout, layout_of


def install() -> None:
    patch("sync_params_buffers", _skip_job_wide_sync)
    patch("init_reducer", _sync_within_group)
    for point in "stage 2", "stage 3":
        patch(point, _refuse_group_sharding)


def _skip_job_wide_sync(
    sync: Callable[..., None], model: Layer, comm_group: Any = None, *rest: Any, **options: Any
) -> None:
    if comm_group is not None or _first_layout(model) is None:
        sync(model, comm_group, *rest, **options)


def _sync_within_group(init_reducer: Callable[..., None], wrapper: Any) -> None:
    if (layout := _first_layout(wrapper)) is not None:
        group, gathered = wrapper.group, list[paddle.Tensor]()
        own = paddle.to_tensor([layout.communicator.rank], place=place_for(group))
        dist.all_gather(gathered, own, group)
        if len({rank.item() for rank in gathered}) > 1:
            raise ValueError(
                f"DataParallel would average different shards, since its ranks {group.ranks} do "
                "not all hold the same one. Pass group=, with one rank of each tensor-parallel "
                "group, and the same place in each."
            )
        sync_parameters(wrapper, group)
    init_reducer(wrapper)


def _refuse_group_sharding(
    create: Callable[..., None], owner: object, *arguments: Any, **options: Any
) -> None:
    """It clips by one group's norm, and by default takes all ranks for replicas."""
    subject: Any = arguments[0] if arguments else options.get("params", options.get("layer"))
    if any(map(layout_of, subject.parameters() if isinstance(subject, Layer) else subject)):
        raise NotImplementedError(
            "group_sharded_parallel would take this rank's shards for whole weights. Use fleet, "
            "with sharding_degree and mp_degree in its hybrid_configs."
        )
    create(owner, *arguments, **options)


def _first_layout(model: Layer) -> Layout | None:
    return next(filter(None, map(layout_of, model.parameters())), None)
