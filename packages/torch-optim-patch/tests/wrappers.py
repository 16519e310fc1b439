"""Wrappers, composites and already distributed optimizers, written as people write them."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor

from .custom_optimizers import CustomOptimizer


class Forwarder(torch.optim.Optimizer):
    """Like Accelerate's: it forwards everything, and refers to objects of its trainer."""

    state = property(lambda self: self.optimizer.state)
    param_groups = property(lambda self: self.optimizer.param_groups)

    def __init__(self, optimizer):
        self.optimizer, self.trainer = optimizer, object()

    def step(self, closure=None):
        return self.optimizer.step(closure)

    def zero_grad(self, set_to_none=True):
        self.optimizer.zero_grad()

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict):
        self.optimizer.load_state_dict(state_dict)


class _Proxy:
    def __getattr__(self, name):
        return getattr(self._inner, name)

    def step(self, closure=None):
        return self._inner.step(closure)

    def state_dict(self):
        return self._inner.state_dict()

    def load_state_dict(self, state_dict):
        self._inner.load_state_dict(state_dict)


def proxy(optimizer):
    """Like Fabric's: an instance of the optimizer's own class, which forwards to it."""
    result = object.__new__(type("Proxy", (_Proxy, type(optimizer)), {}))
    vars(result).update(_inner=optimizer, _strategy=object())
    return result


class Composite(torch.optim.Optimizer):
    """Several optimizers in a list behind one object, with a merged state dict."""

    def __init__(self, optimizers):
        self.optimizers, self.defaults = list(optimizers), {}

    @property
    def state(self):
        return defaultdict(dict, {p: s for each in self.optimizers for p, s in each.state.items()})

    @property
    def param_groups(self):
        return [group for each in self.optimizers for group in each.param_groups]

    def step(self, closure=None):
        for each in self.optimizers:
            each.step()

    def zero_grad(self, set_to_none=True):
        for each in self.optimizers:
            each.zero_grad()

    def state_dict(self):
        state, groups, offset = {}, [], 0
        for part in (each.state_dict() for each in self.optimizers):
            state |= {key + offset: value for key, value in part["state"].items()}
            for group in part["param_groups"]:
                groups.append(group | {"params": [key + offset for key in group["params"]]})
            offset = sum(len(group["params"]) for group in groups)
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict):
        groups, state = list(state_dict["param_groups"]), state_dict["state"]
        for each in self.optimizers:
            own = [groups.pop(0) for _ in each.param_groups]
            keys = [key for group in own for key in group["params"]]
            keys += [str(key) for key in keys]  # `dcp.load` puts numbers under those
            entries = {key: state[key] for key in keys if key in state}
            each.load_state_dict({"state": entries, "param_groups": own})


class SharesGroups(torch.optim.Optimizer):
    """A composite that shares its optimizers' groups, and has only torch's own state dict."""

    def __init__(self, optimizers):
        self.by_name = {f"part {i}": each for i, each in enumerate(optimizers)}
        super().__init__([group for each in optimizers for group in each.param_groups], {})

    def step(self, closure=None):
        for each in self.by_name.values():
            each.step()


class SlowWeights(Forwarder):
    """Like timm's Lookahead: its own state is in the inner optimizer's, and appears late."""

    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, 0

    @torch.no_grad()
    def step(self, closure=None):
        self.optimizer.step(closure)
        self.steps += 1
        for p in (p for group in self.param_groups for p in group["params"]):
            if self.steps % 2 == 0:
                p.copy_(self.state[p].setdefault("slow", p.clone()).lerp_(p, 0.5))


class TakesTurns(CustomOptimizer):
    """Like the reference distributed Muon: one rank steps each parameter, and sends the result."""

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for i, p in enumerate(group["params"]):
                if (owner := i % dist.get_world_size()) == dist.get_rank():
                    update = self.direction(p, self.state[p], group)
                    p.sub_(update / (update.norm() + 1e-7), alpha=group["lr"])
                dist.broadcast(p.data, owner)


class GathersItself(CustomOptimizer):
    """Like dion's Muon: it keeps sharded state, and gathers each update itself."""

    def direction(self, p, state, group):
        update = super().direction(p, state, group)
        if not isinstance(update, DTensor):
            return update / (update.norm() + 1e-7)
        full = update.full_tensor()
        full = full / (full.norm() + 1e-7)
        return distribute_tensor(full, p.device_mesh, p.placements, src_data_rank=None)


def halves(params, first, second):
    return [first(params[: len(params) // 2]), second(params[len(params) // 2 :])]
