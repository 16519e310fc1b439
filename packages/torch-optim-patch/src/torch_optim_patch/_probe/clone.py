"""Copies of an optimizer on other parameters, which can be stepped without a trace on training."""

import copy
import inspect
import random
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torch_optim_patch import _private
from torch_optim_patch._sharding.groups import nested_optimizers, params_of
from torch_optim_patch._sharding.shard import local_tensor
from torch_optim_patch._sharding.tree import map_tensors

PROBE_STEPS = 12
"""Enough to reach what optimizers do only every few steps, or after a short warm-up."""

_NOT_COPIED = {"step", "state_dict", "load_state_dict", "grad_scale", "found_inf"}


class ProbeParam(NamedTuple):
    """A twin's parameter, which plays the real one with that group and position."""

    group: int
    position: int
    values: Tensor


class OptimizerCloner:
    """Remembers how the optimizer began, since a twin starts with no steps behind it."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self._attributes = [
            (it, {name: _if_simple(value) for name, value in vars(it).items()})
            for it in nested_optimizers(optimizer)
        ]
        self._groups: list[dict[str, Any]] = []
        self._frozen: set[tuple[int, int]] = set()
        self._seeds: dict[tuple[int, int], Any] = {}
        self._shared_seeds = {k: v for k, v in optimizer.state.items() if not isinstance(k, Tensor)}
        self._shared_seeds = _outline(self._shared_seeds)
        self.record_new_groups()

    def record_new_groups(self) -> None:
        for group_index in range(len(self._groups), len(self.optimizer.param_groups)):
            group = self.optimizer.param_groups[group_index]
            self._groups.append({key: _if_simple(value) for key, value in group.items()})
            for index, param in enumerate(group["params"]):
                if not param.requires_grad:
                    self._frozen.add((group_index, index))
                if state := self.optimizer.state.get(param):
                    self._seeds[group_index, index] = _outline(state)

    def was_frozen_at_start(self, group_index: int, index: int) -> bool:
        return (group_index, index) in self._frozen

    def kind(self, group_index: int, index: int, options: Mapping[str, Any]) -> tuple[Any, ...]:
        """Parameters of one kind and shape get the same keys in their state."""
        param = self.optimizer.param_groups[group_index]["params"][index]
        settings = [
            (key, bool(value) if isinstance(value, float) else repr(value))
            for key, value in self._options(group_index, options).items()
            if key not in ("lr", "param_names") and not isinstance(value, Tensor)
        ]
        marks = [(k, v) for k, v in vars(param).items() if isinstance(v, bool | int | str)]
        seed = repr(self._seeds.get((group_index, index)))
        return group_index, param.dtype, param.device, *settings, *marks, seed

    def make(
        self, probe_params: Sequence[ProbeParam], options: Mapping[str, Any] | None = None
    ) -> Any:
        """A fresh optimizer of the same class. `options` replace those of its groups."""
        real, clone = self.optimizer, object.__new__(type(self.optimizer))
        state: dict[Any, Any] = defaultdict(dict)
        groups: dict[int, dict[str, Any]] = {}
        memo: dict[int, Any] = {id(p): nn.Parameter(torch.empty(0)) for p in params_of(real)}
        for group_index, index, values in probe_params:
            group = real.param_groups[group_index]
            if group_index not in groups:
                groups[group_index] = copy.deepcopy(self._options(group_index, options or group))
                groups[group_index]["params"] = memo[id(group["params"])] = []
                memo[id(group)] = groups[group_index]
            original, param = group["params"][index], nn.Parameter(values)
            vars(param).update(vars(original))
            memo[id(original)] = param
            groups[group_index]["params"].append(param)
            if seed := self._seeds.get((group_index, index)):
                state[param] = _fill(seed, original.shape, param)
        state.update(_fill(self._shared_seeds, None, probe_params[0].values))

        memo |= {id(real): clone, id(real.state): state, id(real.param_groups): [*groups.values()]}
        for source, _ in self._attributes:  # a deep copy would drop an inner one's attributes
            memo.setdefault(id(source), object.__new__(type(source)))
            memo.setdefault(id(source.state), defaultdict(dict))
        for source, attributes in self._attributes:
            copied = vars(memo[id(source)])
            for name, first in attributes.items():
                if name.startswith(_private.HOOK_TABLES):
                    copied[name] = OrderedDict()
                elif name not in _NOT_COPIED and name in vars(source):
                    copied[name] = value = vars(source)[name] if first is _COMPLEX else first
                    with suppress(Exception):  # a process group, say, is shared
                        copied[name] = copy.deepcopy(value, memo)
        if callable(train := getattr(clone, "train", None)):  # as schedule-free ones need
            train()
        return clone

    def _options(self, group_index: int, current: Mapping[str, Any]) -> dict[str, Any]:
        """Today's options, without what steps have added, and with counters at their start."""
        # An integer that has become a float is no counter, but a setting such as SGD's momentum.
        options = {
            key: first if type(first) is type(current.get(key)) is int else current.get(key, first)
            for key, first in self._groups[group_index].items()
            if key != "params" and (key in current or first is not _COMPLEX)
        }
        if (rate := options.get("lr")) is not None and rate < 0.01:  # or no change would show
            options["lr"] = rate * 0 + 0.01
        return options


def step_clone(
    clone: Any,
    set_gradients: Callable[[], None],
    run: Callable[..., Any] | None = None,
    *,
    offer_closure: bool = False,
) -> None:
    """Step once, with a closure if the optimizer requires one. `run` replaces the class's step."""
    set_gradients()
    own = _private.step_without_hooks(clone)
    closure = inspect.signature(own).parameters.get("closure")
    run = run or (lambda *closure: own(clone, *closure))
    if closure is None or not (offer_closure or closure.default is inspect.Parameter.empty):
        run()
    else:
        run(lambda: set_gradients() or torch.tensor(0.01))  # type: ignore[func-returns-value]


@contextmanager
def isolated() -> Iterator[None]:
    """Leave every random generator as it was, and keep a twin's warnings to itself."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with (
            torch.random.fork_rng(devices),
            torch.inference_mode(False),
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


_COMPLEX = object()


def _if_simple(value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim == 0:
        return local_tensor(value).detach().clone()
    return value if value is None or isinstance(value, int | float | str) else _COMPLEX


def _outline(state: Mapping[Any, Any]) -> Any:
    """A copy that holds no large tensor."""

    def copied(tree: Any) -> Any:
        if isinstance(tree, dict):
            return {key: copied(value) for key, value in tree.items()}
        return [*map(copied, tree)] if isinstance(tree, list) else tree

    def outline(tensor: Tensor) -> Tensor:
        if tensor.ndim == 0:
            return local_tensor(tensor).detach().clone()  # type: ignore[no-any-return]
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    return map_tensors(outline, copied(dict(state)))


def _fill(outline: Any, real_shape: torch.Size | None, param: Tensor) -> Any:
    def fill(tensor: Tensor) -> Tensor:
        if tensor.ndim == 0:
            return tensor
        if tensor.shape == real_shape:
            return torch.zeros_like(param, dtype=tensor.dtype)
        return torch.zeros_like(tensor, device=param.device)

    return map_tensors(fill, copy.deepcopy(outline))
