"""Decides how to step an optimizer that has no adapter, by stepping twins on small tensors."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from torch_optim_patch import _private
from torch_optim_patch._adapters import PerTensor
from torch_optim_patch._errors import needs_gather_error
from torch_optim_patch._param_swap import ParamSwapper
from torch_optim_patch._probe.clone import (
    PROBE_STEPS,
    OptimizerCloner,
    ProbeParam,
    isolated,
    step_clone,
)
from torch_optim_patch._probe.op_tracer import OpTracer, without_randomness
from torch_optim_patch._probe.schema import Schemas
from torch_optim_patch._sharding.groups import param_positions, params_of
from torch_optim_patch._sharding.shard import (
    Shard,
    first_error_across_ranks,
    full_tensor,
    local_tensor,
)
from torch_optim_patch._sharding.tree import flatten_tree

_SCALES = (1.0, 1e3, 1e-3)  # of the gradients, so that a threshold on a norm is crossed


def runs_on_dtensors(cloner: OptimizerCloner, schemas: Schemas) -> bool:
    """Whether the optimizer's own step is right on DTensors. A collective.

    Raises:
        OptimizerStateError: It is not element-wise.
    """
    optimizer, tracer = cloner.optimizer, OpTracer()
    try:
        expected = _Run(cloner, tracer=tracer)
    except Exception as error:
        raise needs_gather_error(
            optimizer, f"cannot be tried on small tensors ({error!r})"
        ) from error
    trained = [(i, j) for i, j, _ in _trainable(optimizer)]  # the real shapes may differ
    if op := tracer.first_reduction or next(
        filter(None, (schemas.of(*it).first_reduction for it in trained)), None
    ):
        raise needs_gather_error(optimizer, f"looks across a tensor (it calls {op})")

    if lost := schemas.of(*trained[0]).unsaved_attributes:
        warnings.warn(
            f"{type(optimizer).__name__} keeps state in its attributes {lost}, and cannot resume.",
            RuntimeWarning,
            stacklevel=2,
        )

    try:
        with without_randomness() if tracer.is_random else nullcontext():
            expected = _Run(cloner) if tracer.is_random else expected
            with DTensorGuard(optimizer):
                run = _Run(cloner, distributed=True)
        is_right = run.has_plain_state() and run.matches(expected, exact=False)
        message = "" if is_right else "its results or its state differ"
    except Exception as error:
        message = repr(error)[:200]
    if message := first_error_across_ranks(message, params_of(optimizer)):
        warnings.warn(
            f"{type(optimizer).__name__} does not work on DTensors ({message}), so it will step "
            "on gathered tensors, which is slower.",
            RuntimeWarning,
            stacklevel=2,
        )
    return not message


def steps_separately(cloner: OptimizerCloner) -> bool:
    """Whether one step for each parameter gives the bits of one step for all. A collective."""
    try:
        together, apart = (_Run(cloner, varied=True, separately=it) for it in (False, True))
        is_same = together.has_moved() and apart.matches(together, exact=True)
        is_same &= not together.moves_for_its_closure  # which separate steps evaluate beforehand
    except Exception:
        is_same = False
    return not first_error_across_ranks("" if is_same else "no", params_of(cloner.optimizer))


class DTensorGuard(TorchFunctionMode):
    """Stops the two ways in which plain code is silently wrong on DTensors.

    Reading a number gives only this rank's part of it, and assigning `data` does nothing.
    """

    _READS = frozenset({"item", "tolist", "__bool__", "__float__", "__int__", "is_nonzero"})

    _SET_DATA: Any = Tensor.data.__set__  # type: ignore[attr-defined]

    def __init__(self, optimizer: Any) -> None:
        super().__init__()
        self._optimizer = optimizer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == self._SET_DATA and isinstance(args[0], DTensor):
            old, new = (local_tensor(it).untyped_storage() for it in args)
            if old is not new:  # `p.data -= update` keeps the storage
                raise needs_gather_error(self._optimizer, "assigns to a tensor's data")
        if getattr(func, "__name__", None) in self._READS and isinstance(args[0], DTensor):
            return func(full_tensor(args[0]))
        return func(*args, **(kwargs or {}))


class _Run:
    """Some steps of a twin, with up to three parameters of each kind.

    Args:
        varied: Some steps get a closure, and in some the last parameter has no gradient.
    """

    def __init__(
        self,
        cloner: OptimizerCloner,
        *,
        distributed: bool = False,
        separately: bool = False,
        varied: bool = False,
        tracer: OpTracer | None = None,
    ) -> None:
        kinds: dict[Any, list[tuple[int, int, Any]]] = {}
        for i, j, param in _trainable(cloner.optimizer):
            kind = cloner.kind(i, j, cloner.optimizer.param_groups[i])
            kinds.setdefault((kind, param.ndim, getattr(param, "placements", ())), []).append(
                (i, j, param)
            )
        chosen = sorted(
            (it for members in kinds.values() for it in members[:3]), key=lambda it: it[:2]
        )
        self._real = [param for *_, param in chosen]
        self._distributed, self._varied = distributed, varied
        self.moves_for_its_closure = False
        self._generator = torch.Generator().manual_seed(0)
        with isolated():
            torch.default_generator.manual_seed(0)
            self._starts = [self._draw(param, 0.1) for param in self._real]
            probe_params = [
                ProbeParam(i, j, self._place(start.clone(), param))
                for (i, j, param), start in zip(chosen, self._starts, strict=True)
            ]
            self._clone = cloner.make(probe_params)
            own = partial(_private.step_without_hooks(self._clone), self._clone)
            lent = partial(ParamSwapper(PerTensor(self._clone)).step, own)
            self._train(lent if separately else None, tracer)

    def matches(self, expected: "_Run", *, exact: bool) -> bool:
        pairs = zip(params_of(self._clone), params_of(expected._clone), self._starts, strict=True)
        for ours, theirs, start in pairs:
            split = Shard.of(ours).local_view
            got, wanted = local_tensor(ours.detach()).flatten(), split(theirs.detach()).flatten()
            allowed = (wanted - split(start).flatten()).norm() * (
                0.05 if got.element_size() < 4 else 1e-4
            )
            if not (torch.equal(got, wanted) if exact else (got - wanted).norm() <= allowed):
                return False
        return True

    def has_moved(self) -> bool:
        return not all(map(torch.equal, params_of(self._clone), self._starts))

    def has_plain_state(self) -> bool:
        """Whether each value is a number, or a tensor that is placed as its shape implies."""
        for param in params_of(self._clone):
            for value in flatten_tree(self._clone.state.get(param, {})).values():
                if isinstance(value, Tensor):
                    is_like = value.shape == param.shape and isinstance(param, DTensor)
                    if isinstance(value, DTensor) != is_like and value.ndim:
                        return False
                elif not (value is None or isinstance(value, int | float | str | list | tuple)):
                    return False
        return True

    def _train(self, run: Callable[..., Any] | None, tracer: OpTracer | None) -> None:
        params = params_of(self._clone)
        for step in range(PROBE_STEPS):
            gradients = [
                self._place(self._draw(real, _SCALES[(step // 2 + i * (step % 2)) % 3]), real)
                for i, real in enumerate(self._real)
            ]

            if self._varied and step % 5 == 4 and len(params) > 1:
                gradients.pop()

            weights = [param.clone() for param in params] if self._varied else []

            def set_gradients(gradients: Any = gradients, weights: Any = weights) -> None:
                self.moves_for_its_closure |= not all(map(torch.equal, params, weights))
                for param, gradient in zip_longest(params, gradients):
                    param.grad = None if gradient is None else gradient.clone()

            with tracer or torch.no_grad():
                step_clone(self._clone, set_gradients, run, offer_closure=self._varied and step > 8)

    def _draw(self, real: Tensor, scale: float) -> Tensor:
        values = torch.randn(_small_shape(real), generator=self._generator) * scale
        return values.to(real.device, real.dtype)

    def _place(self, values: Tensor, real: Any) -> Tensor:
        if not (self._distributed and isinstance(real, DTensor)):
            return values
        shard = Shard.of(real)
        shard = replace(shard, layout=replace(shard.layout, shape=tuple(values.shape)))
        return shard.distribute(shard.local_part(values))


def _trainable(optimizer: Any) -> list[tuple[int, int, Any]]:
    return [
        (i, j, param) for param, (i, j) in param_positions(optimizer).items() if param.requires_grad
    ]


def _small_shape(param: Tensor) -> list[int]:
    """Uneven where one mesh dimension cuts it, and even where several do."""
    splits = Shard.of(param).layout.splits
    parts = [[split.parts for split in splits if split.dim == dim] for dim in range(param.ndim)]
    return [
        2 * prod(it) + (len(it) < 2) + 2 * (dim == 1) * (not it) for dim, it in enumerate(parts)
    ]
