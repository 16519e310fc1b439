from torch_optim_patch._pickle_compat import DiscardedCache

Cut = Layout = DiscardedCache
