"""The backends that run a validated call when shared memory alone cannot.

`gloo` connects CPU ranks across hosts, and `nccl` and `cuda` serve GPU tensors. `rendezvous` finds
the ranks that share a host, and opens their shared memory.
"""
