from torch_optim_patch._pickle_compat import DiscardedCache

Stepper = DiscardedCache
