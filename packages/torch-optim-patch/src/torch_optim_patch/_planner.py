"""Loads checkpoints whose keys or shapes differ from those that the optimizer expects."""

import io
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, ReadItem
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import Metadata
from torch.optim import Optimizer

from torch_optim_patch._checkpoint import registry
from torch_optim_patch._checkpoint.fitting import Fitter
from torch_optim_patch._checkpoint.templates import templates_by_order, templates_by_tag
from torch_optim_patch._errors import OptimizerStateError
from torch_optim_patch._sharding.groups import innermost_optimizers


class FittingPlanner(DefaultLoadPlanner):
    """The planner that `dcp.load` uses in place of its default, for a patched optimizer's state."""

    def set_up_planner(
        self, state_dict: Any, metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        """Change the optimizers' entries in `state_dict` to the keys and shapes that were saved.

        Args:
            state_dict: The state dict to load into, which is changed in place.
            metadata: The checkpoint's index.
            is_coordinator: Whether this rank coordinates the load.

        Raises:
            OptimizerStateError: The parameter groups of the state dict, the optimizers and the
                checkpoint do not match, or flashoptim's saved scales cannot be matched to their
                codes.
        """
        assert metadata is not None
        self._fitter = Fitter(metadata.state_dict_metadata)
        self._fit(state_dict)
        super().set_up_planner(state_dict, metadata, is_coordinator)
        self._fitter.add_native_scales()

    def create_local_plan(self) -> LoadPlan:
        """Plan this rank's reads.

        Returns:
            The default plan, without the options that the checkpoint lacks, and with reads for
                flashoptim's own scales.
        """
        assert self.metadata is not None
        if not (self._fitter.optional or self._fitter.raw_reads):
            return super().create_local_plan()
        wanted = {k: v for k, v in self.state_dict.items() if k not in self._fitter.optional}
        plan = create_default_local_load_plan(wanted, self.metadata, not self.allow_partial_load)
        raw_items = [item for item, _ in self._fitter.raw_reads.values()]
        return replace(plan, items=plan.items + raw_items)

    def resolve_tensor(self, read_item: ReadItem) -> Any:
        """Find the destination of a read.

        Args:
            read_item: An item of the plan.

        Returns:
            The tensor into which the item is read.
        """
        raw = self._fitter.raw_reads.get(read_item.dest_index)
        return super().resolve_tensor(read_item) if raw is None else raw[1]

    def _fit(self, state_dict: Any) -> None:
        for template in templates_by_tag(state_dict):
            is_lenient = registry.is_enabled() and not self.allow_partial_load
            self._fitter.fit(template, lenient=is_lenient)


class LoadPlanner(FittingPlanner):
    """A planner for `dcp.load` that reads whatever optimizer state was saved.

    By default, `dcp.load` fails on a key that the optimizer expects and the checkpoint lacks. With
    this planner it also reads checkpoints in which a parameter has no state, has state in another
    precision or in its library's own form, or has state that NeMo's patch wrote.
    `set_optimizer_state_dict` then converts the state, or raises. After `enable`, `dcp.load` does
    all this by default.

    The state dict must be sharded, and may be flattened. `dcp.load` calls the planner's methods,
    and wraps their errors in its `CheckpointException`.

    Args:
        *optimizers: The patched optimizers or their wrappers, in the order in which their state
            dicts appear within the state dict that is loaded.

    Raises:
        OptimizerStateError: No optimizer was given, or one of them is not patched.
        TypeError: An argument is not a `torch.optim.Optimizer`.

    Example:
        ```python
        import torch
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import (
            get_optimizer_state_dict,
            set_optimizer_state_dict,
        )
        from torch_optim_patch import LoadPlanner, patch

        # An unpatched optimizer saves no state for the bias, which has had no gradient.
        model = torch.nn.Linear(2, 2)
        unpatched = torch.optim.AdamW(model.parameters())
        model.weight.sum().backward()
        unpatched.step()
        dcp.save(get_optimizer_state_dict(model, unpatched), checkpoint_id="old")

        optimizer = patch(torch.optim.AdamW(model.parameters()))
        state = get_optimizer_state_dict(model, optimizer)
        dcp.load(state, checkpoint_id="old", planner=LoadPlanner(optimizer))
        set_optimizer_state_dict(model, optimizer, state)
        print(model.weight in optimizer.state, model.bias in optimizer.state)  # True False
        ```
    """

    def __init__(self, *optimizers: Optimizer) -> None:
        super().__init__()
        for optimizer in optimizers:
            registry.require_optimizer(optimizer)
        self._optimizers = [leaf for each in optimizers for leaf in innermost_optimizers(each)]
        if not optimizers or not all(map(registry.patch_of, self._optimizers)):
            raise OptimizerStateError("give LoadPlanner the optimizer, after patch(optimizer).")
        self._names: dict[str, set[str]] = {}

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        """Load a value that is not a tensor. A group's saved parameter names are only compared.

        Args:
            read_item: The item of the plan that was read.
            value: The item's serialized bytes.

        Raises:
            OptimizerStateError: The checkpoint and the optimizer have different parameters in a
                group.
        """
        # Without the comparison, a renamed parameter would look like one that has no state yet.
        if (names := self._names.get(read_item.dest_index.fqn)) is None:
            super().load_bytes(read_item, value)
        elif unmatched := sorted(names ^ set(torch.load(value, weights_only=True)), key=str):
            raise OptimizerStateError(
                f"cannot load parameter {unmatched[0]!r}: only one of the checkpoint and the "
                f"optimizer has it in {read_item.dest_index.fqn}. Keep the names and groups that "
                "were saved."
            )

    def _fit(self, state_dict: Any) -> None:
        found = [each for each in map(registry.saver_of, self._optimizers) if each]
        templates = templates_by_tag(state_dict)
        if not set(found) <= {template.saver for template in templates}:
            templates = templates_by_order(state_dict, found)
        self._names = {}
        for template in templates:
            self._fitter.fit(template, lenient=template.saver in found)
            if not template.is_flat:
                self._names[template.option_sections()[0].path + "params"] = set(template.names)
