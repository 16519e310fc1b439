"""The entry points, which patch one optimizer or all of them."""

import gc
from functools import cache, wraps
from typing import Any, Literal, TypeVar

from torch.optim import Optimizer

from torch_optim_patch._checkpoint import registry
from torch_optim_patch._checkpoint.registry import patch_of
from torch_optim_patch._install import callers
from torch_optim_patch._install.methods import Patch, install_hooks, own_patch, too_late_error
from torch_optim_patch._sharding.groups import (
    innermost_optimizers,
    nested_optimizers,
    wrappers_of,
)
from torch_optim_patch._swap.plan import BUCKET_BYTES, Mode

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)

_Patch = Patch  # the name in pickles from version 0.1.0


def patch(
    optimizer: AnyOptimizer,
    *,
    gather: bool | Literal["owner"] = False,
    bucket_bytes: int = BUCKET_BYTES,
) -> AnyOptimizer:
    """Make an optimizer step, save, resume and reshard correctly under FSDP2.

    Call it on every rank, after `fully_shard` and the optimizer's construction. Then use torch's
    own checkpoint calls as usual. No other optimizer changes, except those inside a wrapper. A
    second call does nothing, except that it can still choose `gather` before the first step.

    Args:
        optimizer: Any `torch.optim.Optimizer`, or a wrapper around one or several.
        gather: Step on full tensors. With "owner", one rank steps each parameter and alone keeps
            its state. With True, every rank does, which is correct for any optimizer.
        bucket_bytes: How many bytes of weights an owner receives at a time.

    Returns:
        The same optimizer.

    Raises:
        TypeError: `optimizer` is not a `torch.optim.Optimizer`.
        ValueError: `gather` or `bucket_bytes` has no such value.
        OptimizerStateError: The optimizer could step wrongly in this mode, and the message names
            the cheapest mode that is right. It is also raised if the call comes too late, because
            the optimizer has state in another layout, its `step` was replaced, or a trainer would
            already have loaded its checkpoint.

    Example:
        ```python
        import torch
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
        from torch.distributed.fsdp import fully_shard
        from torch_optim_patch import patch

        torch.distributed.init_process_group()
        model = fully_shard(torch.nn.Linear(8, 5))
        optimizer = patch(torch.optim.Adafactor(model.parameters()))
        model(torch.ones(8)).sum().backward()
        optimizer.step()

        state = get_optimizer_state_dict(model, optimizer)
        dcp.save({"optimizer": state}, checkpoint_id="step-1")
        print(sorted(state["state"]["weight"]))  # ['col_var', 'row_var', 'step']
        ```
    """
    registry.require_optimizer(optimizer)
    mode = _mode(gather, bucket_bytes, only_if_needed=False)
    install_hooks()
    family = [*wrappers_of(optimizer), *innermost_optimizers(optimizer)]
    new = [Patch(each, mode) for each in family if own_patch(each) is None]
    for current in filter(None, map(own_patch, family)):
        current.request(mode)
    holders = nested_optimizers(optimizer)
    try:
        for each in new:
            each.install(holders)
        for each in family:
            patch_of(each).plan()
        for each in new:
            each.check_can_resume()
    except BaseException:
        for each in new:
            each.uninstall()
        raise
    return optimizer


def enable(gather: bool | Literal["owner"] = False, *, bucket_bytes: int = BUCKET_BYTES) -> None:
    """Patch every optimizer of this process, before its first step, save or load.

    Use it where a trainer constructs the optimizer. Call it on every rank, before training starts.
    From then on, `dcp.load` also reads what would otherwise need `LoadPlanner`.

    Args:
        gather: The mode of `patch` for each optimizer that cannot step on shards. The others, such
            as AdamW, keep their state sharded.
        bucket_bytes: How many bytes of weights an owner receives at a time.

    Returns:
        Nothing. What `patch` would raise is raised by an optimizer's first step, save or load.

    Raises:
        ValueError: `gather` or `bucket_bytes` has no such value.
        OptimizerStateError: This release does not know the installed torch, or a trainer would
            already have loaded its checkpoint.

    Example:
        ```python
        import torch
        import torch_optim_patch
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
        from torch.distributed.fsdp import fully_shard

        torch_optim_patch.enable(gather="owner")

        # A trainer does all of this.
        torch.distributed.init_process_group()
        model = fully_shard(torch.nn.Linear(8, 5))
        optimizer = torch.optim.Adafactor(model.parameters())
        model(torch.ones(8)).sum().backward()
        optimizer.step()
        state = get_optimizer_state_dict(model, optimizer)
        print(sorted(state["state"]["weight"]))  # ['col_var', 'row_var', 'step']
        ```
    """
    mode = _mode(gather, bucket_bytes, only_if_needed=True)
    if not registry.is_enabled() and (callback := callers.training_callback()):
        raise too_late_error(callback)
    install_hooks()
    _patch_new_optimizers()
    registry.process.enabled_mode = mode
    existing = [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]
    for optimizer in existing:
        if (current := own_patch(optimizer)) is None:
            Patch(optimizer, mode).install(existing)
        elif current.mode.only_if_needed and not current.has_started:
            current.set_mode(mode)


def _mode(gather: Any, bucket_bytes: int, *, only_if_needed: bool) -> Mode:
    chosen: Any = gather if isinstance(gather, str) else bool(gather)
    return Mode(chosen, bucket_bytes, only_if_needed)


@cache
def _patch_new_optimizers() -> None:
    """Patch each optimizer as it is created. A wrapper may never call `Optimizer.__init__`."""
    initialize = Optimizer.__init__

    def __new__(cls: type, *_: Any, **__: Any) -> Any:
        optimizer: Any = object.__new__(cls)
        if mode := registry.process.enabled_mode:
            Patch(optimizer, mode).install([])
        return optimizer

    @wraps(initialize)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if found := own_patch(self):
            found.wrap_state([self])

    Optimizer.__new__ = staticmethod(__new__)  # type: ignore[method-assign]
    Optimizer.__init__ = __init__  # type: ignore[method-assign]
