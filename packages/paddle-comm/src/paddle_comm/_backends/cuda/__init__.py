"""The Python side of the optional CUDA kernels. None of it has run on a GPU.

`library` binds the C interface, and `kernels` runs calls on Paddle's tensors. `selection` uses the
kernels only after `self_check` has compared them with NCCL.
"""
