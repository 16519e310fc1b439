"""The user's own classes and functions that `fixtures/pickles-v1.pkl` names. Do not rename them."""

import torch

from torch_optim_patch import Adapter, BlockFormat, Quantized


def decode(codes):
    return codes / 127


def encode(values):
    return (values * 127).round().to(torch.int8)


class PicklesItsAttributes(torch.optim.AdamW):
    """Unlike torch's optimizers, it pickles all its attributes, and so the patch's methods."""

    def __getstate__(self):
        return vars(self)


class Int8(torch.optim.Optimizer):
    """It only keeps the last gradient, quantized in blocks of two."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def __getstate__(self):
        return vars(self)

    def step(self):
        for param in self.param_groups[0]["params"]:
            scales = param.grad.view(-1, 2).abs().amax(dim=1)
            codes = encode(param.grad.view(-1, 2) / scales[:, None]).view(param.shape)
            self.state[param].update(codes=codes, scales=scales)


class Int8Adapter(Adapter):
    stepping = "local"

    def describe(self, state, param):
        if "codes" in state:
            int8 = BlockFormat("int8", 2, decode, encode)
            state["gradient"] = Quantized(state.pop("codes"), state.pop("scales"), int8)
        return state

    def restore(self, described, param, group):
        return {"codes": described["gradient"].codes, "scales": described["gradient"].scales}
