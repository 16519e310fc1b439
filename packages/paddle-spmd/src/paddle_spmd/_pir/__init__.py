"""Conversion between Paddle's programs (PIR) and this package's graphs.

It reads layers and saved models into graphs, appends the backward pass, and runs single ops with
Paddle's kernels. `layers` runs a layer as it is written, inside a `recording`. For that time,
`steering`, `placements`, `py_layers` and `eager_methods` replace what works only on real tensors.

Most of its modules import Paddle, so callers import them inside functions.
"""
