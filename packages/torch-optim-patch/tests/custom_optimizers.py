"""Optimizers that the patch has never seen, written in the ways that people write them."""

import copy
import random

import numpy as np
import torch

from torch_optim_patch import Adapter, BlockFormat, Quantized, register_adapter


class CustomOptimizer(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        self.begin()
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    self.update(p, self.state[p], group)

    def begin(self):
        pass

    def update(self, p, state, group):
        p.sub_(self.direction(p, state, group), alpha=group["lr"])

    def direction(self, p, state, group):
        if "momentum" not in state:
            state["momentum"] = torch.zeros_like(p)
        return state["momentum"].mul_(0.9).add_(p.grad)


class Lion(CustomOptimizer):
    def direction(self, p, state, group):
        return super().direction(p, state, group).sign()


class AssignsData(CustomOptimizer):
    def update(self, p, state, group):
        p.data = p.data - group["lr"] * self.direction(p, state, group)


class PlainState(CustomOptimizer):
    def direction(self, p, state, group):
        state["momentum"] = 0.9 * state.get("momentum", torch.zeros(p.shape)) + p.grad
        return state["momentum"]


class CountsEverywhere(CustomOptimizer):
    """Its counters are in every place that torch's checkpoint calls do not look."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, lr)
        self.steps = 0

    def step(self, closure=None):
        loss = closure() if closure else None
        super().step()
        return loss

    def begin(self):
        self.steps += 1
        self.state["total"] = self.state.get("total", 0) + 1
        for group in self.param_groups:
            group["ticks"] = group.get("ticks", 0) + 1

    def direction(self, p, state, group):
        counts = self.steps * self.state["total"] * group["ticks"]
        return super().direction(p, state, group) / counts


class Nested(CustomOptimizer):
    """Its state is in containers, one key appears late, and one is float64."""

    def direction(self, p, state, group):
        if not state:
            pair = torch.zeros_like(p), torch.zeros_like(p, dtype=torch.float64)
            state.update(step=0, moments={1: pair})
        state["step"] += 1
        fast, slow = state["moments"][1]
        fast.lerp_(p.grad, 0.5), slow.lerp_(p.grad.double(), 0.1)
        if state["step"] == 4:
            state["anchor"] = p.grad.clone()
        return fast + slow.to(p.dtype) + state.get("anchor", 0)


class Lamb(CustomOptimizer):
    def direction(self, p, state, group):
        update = super().direction(p, state, group)
        return update * (p.norm().item() / update.norm().item())


class ClipsRarely(CustomOptimizer):
    """Takes the norm of all gradients, and acts on it only when it is large."""

    def begin(self):
        grads = [
            p.grad for group in self.param_groups for p in group["params"] if p.grad is not None
        ]
        if (norm := sum(grad.square().sum().item() for grad in grads) ** 0.5) > 100:
            for grad in grads:
                grad.mul_(100 / norm)


class NormsWhenLarge(CustomOptimizer):
    def direction(self, p, state, group):
        update = super().direction(p, state, group)
        return update / update.std() if p.numel() > 5000 else update


class NormsMuchLater(CustomOptimizer):
    def direction(self, p, state, group):
        update, state["step"] = super().direction(p, state, group), state.get("step", 0) + 1
        return update / update.abs().sum().item() if state["step"] > 30 else update


class NormalizedAdam(torch.optim.Adam):
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                p.grad -= p.grad.mean().item()
        super().step(closure)


class KeepsLists(CustomOptimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, lr)
        self.params = list(self.param_groups[0]["params"])
        self.momenta = [torch.zeros_like(p) for p in self.params]

    @torch.no_grad()
    def step(self, closure=None):
        for p, momentum in zip(self.params, self.momenta, strict=True):
            p.sub_(momentum.mul_(0.9).add_(p.grad), alpha=0.01)


class NoisyAssignsData(CustomOptimizer):
    def update(self, p, state, group):
        p.data = p.data - group["lr"] * p.grad + 0 * torch.randn_like(p)


class Noisy(CustomOptimizer):
    def update(self, p, state, group):
        p.data -= group["lr"] * p.grad + 0 * torch.randn_like(p)


class Dithers(CustomOptimizer):
    def begin(self):
        random.random(), np.random.random(), torch.rand(())


class SetsUpOnce(CustomOptimizer):
    """As in optimi, a flag says whether the first step has added a counter to the group."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, lr)
        self.param_groups[0]["is_set_up"] = False

    def begin(self):
        (group,) = self.param_groups
        if not group["is_set_up"]:
            group.update(is_set_up=True, ticks=0)
        group["ticks"] += 1


class CopiesItsWeights(CustomOptimizer):
    def direction(self, p, state, group):
        state["previous"] = copy.deepcopy(p.data)
        return p.grad


class AssignsDataMuchLater(CustomOptimizer):
    def update(self, p, state, group):
        state["step"] = state.get("step", 0) + 1
        if state["step"] > 14:
            p.data = p.data - p.grad


class UsesTheLoss(Lamb):
    """It gets the loss from a closure, or as an argument, or does without."""

    def step(self, closure=None, loss=1.0):
        self.param_groups[0]["lr"] = 0.01 * float(closure() if closure else loss)
        super().step()


class LooksUphill:
    """As sharpness-aware optimizers do, it evaluates its closure at other weights."""

    @torch.no_grad()
    def step(self, closure=None):
        if closure:
            params = [p for group in self.param_groups for p in group["params"]]
            starts = [p.clone() for p in params]
            for p in params:
                p.add_(0.05)
            closure()
            for p, start in zip(params, starts, strict=True):
                p.copy_(start)
        super().step()


class DecaysUnused(Lamb):
    def begin(self):
        for p in self.param_groups[0]["params"]:
            p.mul_(0.9)


class Masked(CustomOptimizer):
    """Nothing moves without the state that its constructor made."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, lr)
        self.steps = 0
        for p in self.param_groups[0]["params"]:
            self.state[p]["mask"] = torch.ones_like(p)

    def begin(self):
        self.steps += 1

    def direction(self, p, state, group):
        return p.grad * state["mask"] / self.steps


class Wrapper(torch.optim.Optimizer):
    """Forwards all but its step, and skips Optimizer's constructor."""

    state = property(lambda self: self.optimizer.state)
    param_groups = property(lambda self: self.optimizer.param_groups)

    def __init__(self, params, lr=0.01, inner=torch.optim.AdamW):
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = {}, {}
        self.optimizer = inner(params, lr=lr)

    def step(self, closure=None):
        self.optimizer.step(closure)

    def zero_grad(self):
        self.optimizer.zero_grad()

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict):
        self.optimizer.load_state_dict(state_dict)


class CenteringWrapper(Wrapper):
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            p.grad -= p.grad.mean().item()
        super().step(closure)


class NestsItsStateDict(Wrapper):
    def state_dict(self):
        return {"base": super().state_dict()}


class Int8Momentum(CustomOptimizer):
    """Quantizes whatever tensor it is given, in blocks of 64."""

    def direction(self, p, state, group):
        count = p.numel()
        momentum = p.grad.flatten()
        if state:
            scales = state["scales"].repeat_interleave(64)[:count]
            momentum = momentum + 0.9 * state["codes"].flatten() / 127 * scales
        blocks = torch.nn.functional.pad(momentum, (0, -count % 64)).view(-1, 64)
        state["scales"] = blocks.abs().amax(dim=1)
        codes = (blocks / state["scales"][:, None] * 127).round().to(torch.int8)
        state["codes"] = codes.flatten()[:count].view(p.shape)
        return momentum.view(p.shape)


INT8 = BlockFormat("int8", 64, lambda codes: codes / 127, lambda unit: (unit * 127).round().char())


class Int8Adapter(Adapter):
    stepping = "local"

    def describe(self, state, param):
        if "codes" in state:
            state["momentum"] = Quantized(state.pop("codes"), state.pop("scales"), INT8)
        return state

    def restore(self, described, param, group):
        return {"codes": described["momentum"].codes, "scales": described["momentum"].scales}


register_adapter(Int8Momentum, Int8Adapter)


class Jitters(Lamb):
    def direction(self, p, state, group):
        return super().direction(p, state, group) + torch.randn_like(p)


class KeysById(CustomOptimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, lr)
        self.momenta = {}

    def direction(self, p, state, group):
        return self.momenta.setdefault(id(p), torch.zeros_like(p)).mul_(0.9).add_(p.grad)


class KeepsScratch(CustomOptimizer):
    """Like `KeysById`, but its attribute is only a buffer that each step overwrites."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, lr)
        self.scratch = {}

    def direction(self, p, state, group):
        buffer = self.scratch.setdefault(id(p), torch.zeros_like(p))
        return buffer.copy_(super().direction(p, state, group))


class NegatesGradients(CustomOptimizer):
    """As in Adan, a zero gradient leaves state that is all -0.0."""

    def direction(self, p, state, group):
        update = super().direction(p, state, group) + state.get("negative", 0)
        state["negative"] = -(p.grad * 0).abs()
        return update
