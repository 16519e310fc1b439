"""Conversion between Paddle's programs (PIR) and this package's graphs.

It reads layers and saved models into graphs, appends the backward pass, and runs single ops with
Paddle's kernels. Most of its modules import Paddle, so callers import them inside functions.
"""
