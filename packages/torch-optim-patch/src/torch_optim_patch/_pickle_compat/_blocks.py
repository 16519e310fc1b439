from torch_optim_patch._state.quantization import BlockFormat, Quantized, SavedScales

__all__ = ["BlockFormat", "Quantized", "SavedScales"]
