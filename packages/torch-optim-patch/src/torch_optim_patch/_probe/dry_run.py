"""Decides how to step an optimizer that has no adapter, by stepping clones on small tensors."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from math import prod
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from torch_optim_patch import _private
from torch_optim_patch._adapters import PerTensor
from torch_optim_patch._errors import needs_gather_error, reraise_if_out_of_memory
from torch_optim_patch._param_swap import ParamSwapper
from torch_optim_patch._probe.clone import (
    PROBE_STEPS,
    OptimizerCloner,
    ProbeParam,
    isolated,
    step_clone,
)
from torch_optim_patch._probe.op_tracer import OpTracer, without_null_pointers, without_randomness
from torch_optim_patch._probe.schema import Schemas
from torch_optim_patch._sharding.groups import param_positions, params_of
from torch_optim_patch._sharding.shard import (
    Shard,
    first_error_across_ranks,
    full_tensor,
    local_tensor,
)
from torch_optim_patch._sharding.tree import flatten_tree

_GRADIENT_SCALES = (1.0, 1e3, 1e-3)  # far apart, so that any threshold on a norm is crossed
_WEIGHT_SCALE = 0.1
_PARAMS_PER_KIND = 3
_MAX_REASON_LENGTH = 200

# The largest relative error of an update, with 16-bit weights and with wider ones.
_LOW_PRECISION_TOLERANCE, _TOLERANCE = 0.05, 1e-4

# In a varied run, these steps lack the last gradient, and these are offered a closure.
_STEPS_MISSING_A_GRADIENT = (4, 9)
_STEPS_WITH_A_CLOSURE = (9, 10, 11)


def runs_on_dtensors(cloner: OptimizerCloner, schemas: Schemas) -> bool:
    """Return whether the optimizer's own step is correct on DTensors. A collective.

    Raises:
        OptimizerStateError: The step is not element-wise, or cannot run on small tensors.
    """
    optimizer, tracer = cloner.optimizer, OpTracer()
    try:
        expected = _DryRun(cloner, tracer=tracer)
    except Exception as error:
        reraise_if_out_of_memory(error)
        raise needs_gather_error(
            optimizer, f"cannot be tried on small tensors ({error!r})"
        ) from error
    # A step may take another branch for the real shapes, which the schemas were traced with.
    trained = [(i, j) for i, j, _ in _trainable(optimizer)]
    reductions = (schemas.of(i, j).first_reduction for i, j in trained)
    if op := tracer.first_reduction or next(filter(None, reductions), None):
        raise needs_gather_error(optimizer, f"is not element-wise (it calls {op})")

    if lost := schemas.of(*trained[0]).unsaved_attributes:
        warnings.warn(
            f"{type(optimizer).__name__} keeps state in its attributes {lost}, and cannot resume.",
            RuntimeWarning,
            stacklevel=2,
        )

    try:
        with without_randomness() if tracer.is_random else nullcontext():
            expected = _DryRun(cloner) if tracer.is_random else expected
            with DTensorGuard(optimizer), without_null_pointers():
                run = _DryRun(cloner, distributed=True)
        is_right = run.has_savable_state() and run.matches(expected, exact=False)
        message = "" if is_right else "its results or its state differ"
    except Exception as error:
        reraise_if_out_of_memory(error)
        message = repr(error)[:_MAX_REASON_LENGTH]
    if message := first_error_across_ranks(message, params_of(optimizer)):
        warnings.warn(
            f"{type(optimizer).__name__} does not work on DTensors ({message}), so it will step "
            "on gathered tensors, which is slower.",
            RuntimeWarning,
            stacklevel=2,
        )
    return not message


def steps_separately(cloner: OptimizerCloner) -> bool:
    """Return whether stepping each parameter alone equals stepping all at once. A collective."""
    try:
        together = _DryRun(cloner, varied=True)
        apart = _DryRun(cloner, varied=True, separately=True)
        is_same = (
            together.has_moved()
            and apart.matches(together, exact=True)
            # Separate steps evaluate the closure once, before any weight has moved.
            and not together.moves_before_closure
        )
    except Exception as error:
        reraise_if_out_of_memory(error)
        is_same = False
    message = "" if is_same else "the results differ"
    return not first_error_across_ranks(message, params_of(cloner.optimizer))


class DTensorGuard(TorchFunctionMode):
    """Guards against the ways in which code for plain tensors is silently wrong on DTensors.

    Reading a number would return only this rank's part of it, so the guard reads the full tensor.
    Assigning to `data` would do nothing, and `data_ptr` would give a kernel a null pointer, so the
    guard raises for those.
    """

    _READS = frozenset({"item", "tolist", "__bool__", "__float__", "__int__", "is_nonzero"})

    _SET_DATA: Any = Tensor.data.__set__  # type: ignore[attr-defined]

    def __init__(self, optimizer: Any) -> None:
        super().__init__()
        self._optimizer = optimizer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == self._SET_DATA and isinstance(args[0], DTensor):
            old, new = (local_tensor(tensor).untyped_storage() for tensor in args)
            if old is not new:  # `p.data -= update` keeps the storage
                raise needs_gather_error(self._optimizer, "assigns to a tensor's data")
        if func is Tensor.data_ptr and isinstance(args[0], DTensor):
            raise needs_gather_error(self._optimizer, "takes a tensor's address")
        if func is Tensor.__deepcopy__ and isinstance(args[0], DTensor):
            # Older releases of torch ask for its address first, which a dry run forbids.
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        if getattr(func, "__name__", None) in self._READS and isinstance(args[0], DTensor):
            return func(full_tensor(args[0]))
        return func(*args, **(kwargs or {}))


class _DryRun:
    """Steps a clone that has a few small parameters of each kind.

    Args:
        cloner: Makes the clone.
        distributed: Shard the clone's parameters like the real ones.
        separately: Step one parameter at a time.
        varied: Offer a closure in some steps, and leave out the last gradient in some.
        tracer: Sees every op of the steps.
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
            key = kind, param.ndim, getattr(param, "placements", ())
            kinds.setdefault(key, []).append((i, j, param))
        chosen = [member for members in kinds.values() for member in members[:_PARAMS_PER_KIND]]
        chosen.sort(key=itemgetter(0, 1))
        self._real = [param for *_, param in chosen]
        self._distributed, self._varied = distributed, varied
        self.moves_before_closure = False
        self._generator = torch.Generator().manual_seed(0)
        with isolated(self._real[0]):
            torch.default_generator.manual_seed(0)
            self._starts = [self._draw(param, _WEIGHT_SCALE) for param in self._real]
            probe_params = [
                ProbeParam(i, j, self._distribute(start.clone(), param))
                for (i, j, param), start in zip(chosen, self._starts, strict=True)
            ]
            self._clone = cloner.make(probe_params)
            own_step = partial(_private.step_without_hooks(self._clone), self._clone)
            separate_step = partial(ParamSwapper(PerTensor(self._clone)).step, own_step)
            self._train(separate_step if separately else None, tracer)

    def matches(self, expected: "_DryRun", *, exact: bool) -> bool:
        """Return whether this rank's final weights match those of an unsharded run."""
        runs = zip(params_of(self._clone), params_of(expected._clone), self._starts, strict=True)
        for param, expected_param, start in runs:
            shard = Shard.of(param)
            actual = local_tensor(param.detach()).flatten()
            wanted = shard.local_view(expected_param.detach()).flatten()
            if exact:
                is_match = torch.equal(actual, wanted)
            else:
                update = wanted - shard.local_view(start).flatten()
                tolerance = _LOW_PRECISION_TOLERANCE if actual.element_size() < 4 else _TOLERANCE
                is_match = bool((actual - wanted).norm() <= update.norm() * tolerance)
            if not is_match:
                return False
        return True

    def has_moved(self) -> bool:
        return not all(map(torch.equal, params_of(self._clone), self._starts))

    def has_savable_state(self) -> bool:
        """Return whether each value is plain data, or a tensor placed as its shape implies."""
        for param in params_of(self._clone):
            for value in flatten_tree(self._clone.state.get(param, {})).values():
                if isinstance(value, Tensor):
                    should_be_dtensor = value.shape == param.shape and isinstance(param, DTensor)
                    if value.ndim > 0 and isinstance(value, DTensor) != should_be_dtensor:
                        return False
                elif not (value is None or isinstance(value, int | float | str | list | tuple)):
                    return False
        return True

    def _train(self, run: Callable[..., Any] | None, tracer: OpTracer | None) -> None:
        params = params_of(self._clone)
        for step in range(PROBE_STEPS):
            gradients = [
                self._distribute(self._draw(real, _gradient_scale(step, i)), real)
                for i, real in enumerate(self._real)
            ]

            if self._varied and step in _STEPS_MISSING_A_GRADIENT and len(params) > 1:
                gradients.pop()

            weights = [param.clone() for param in params] if self._varied else []

            def set_gradients(gradients: Any = gradients, weights: Any = weights) -> None:
                self.moves_before_closure |= not all(map(torch.equal, params, weights))
                for param, gradient in zip_longest(params, gradients):
                    param.grad = None if gradient is None else gradient.clone()

            offer_closure = self._varied and step in _STEPS_WITH_A_CLOSURE
            with tracer or torch.no_grad():
                step_clone(self._clone, set_gradients, run, offer_closure=offer_closure)

    def _draw(self, real: Tensor, scale: float) -> Tensor:
        values = torch.randn(_small_shape(real), generator=self._generator, device="cpu") * scale
        return values.to(real.device, real.dtype)

    def _distribute(self, values: Tensor, real: Any) -> Tensor:
        if not (self._distributed and isinstance(real, DTensor)):
            return values
        shard = Shard.of(real)
        shard = replace(shard, layout=replace(shard.layout, shape=tuple(values.shape)))
        return shard.distribute(shard.local_part(values))


def _trainable(optimizer: Any) -> list[tuple[int, int, Any]]:
    return [
        (i, j, param) for param, (i, j) in param_positions(optimizer).items() if param.requires_grad
    ]


def _gradient_scale(step: int, param_index: int) -> float:
    """Change the scale every two steps. In odd steps, also vary it between the parameters."""
    offset = param_index if step % 2 == 1 else 0
    return _GRADIENT_SCALES[(step // 2 + offset) % len(_GRADIENT_SCALES)]


def _small_shape(param: Tensor) -> list[int]:
    """Return a small shape that can be sharded like `param`."""
    splits = Shard.of(param).layout.splits
    shape = []
    for dim in range(param.ndim):
        parts = [split.parts for split in splits if split.dim == dim]
        if not parts:
            shape.append(5 if dim == 1 else 3)  # an unsharded matrix is not square
        elif len(parts) == 1:
            shape.append(2 * parts[0] + 1)  # uneven shards
        else:
            shape.append(2 * prod(parts))  # even shards, where several mesh dimensions split it
    return shape
