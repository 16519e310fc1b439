"""The CUDA kernels' side in Python. None of it has run on a GPU."""
