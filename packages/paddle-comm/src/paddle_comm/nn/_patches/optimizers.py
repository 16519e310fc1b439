"""Keeps an optimizer from deciding anything by this rank's shards alone."""

from collections.abc import Callable
from typing import Any

from paddle_comm._private import found_infinity, optimized_parameters, patch, set_found_infinity
from paddle_comm.nn._layout import layout_of


def install() -> None:
    patch("unscale", _share_overflow)
    for point in "Lamb", "LarsMomentum", "LBFGS", "incubate LBFGS":
        patch(point, _refuse_shards)


def _share_overflow(unscale: Callable[..., None], scaler: Any, optimizer: Any) -> None:
    """If one rank's shard overflows, every rank must skip the step, and lower its scale."""
    unscale(scaler, optimizer)
    if scaler.is_enable():
        layouts = filter(None, map(layout_of, optimized_parameters(optimizer)))
        for communicator in dict.fromkeys(layout.communicator for layout in layouts):
            count = communicator.all_reduce(found_infinity(scaler).astype("int32"))
            set_found_infinity(scaler, count > 0)


def _refuse_shards(method: Callable[..., Any], optimizer: Any, *rest: Any, **options: Any) -> Any:
    if any(map(layout_of, optimized_parameters(optimizer))):
        raise NotImplementedError(
            f"{type(optimizer).__name__} takes norms of whole parameters, and would see only this "
            "rank's shards. Use an element-wise optimizer, such as AdamW."
        )
    return method(optimizer, *rest, **options)
